"""The instruction sets, and the one that this process compiles for. `compiler/instructions.py` emits them."""

import os
from typing import NamedTuple

from llvmlite import binding
from numpy._core._multiarray_umath import __cpu_features__

LANES = 16  # Every vector has this many. LLVM splits it into as many registers as it needs.
TBL = "llvm.aarch64.neon.tbl1.v16i8"
PSHUFB = {8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}  # by the lanes in a register


class Isa(NamedTuple):
    name: str
    features: frozenset[str]  # the LLVM CPU features that it requires
    lanes: int  # 32-bit lanes in a register
    depth: int  # accumulator vectors in a tile; the registers hold twice as many
    multiply: str  # the form of the int8 dot product
    max_bits: int  # the widest code that it takes
    byte_shuffle: str | None
    has_halves: bool = True


_KNOWN = (
    Isa("AVX-512 VNNI", frozenset({"avx512vnni", "avx512bw"}), 16, 8, "vnni", 8, PSHUFB[16]),
    Isa("AVX-VNNI", frozenset({"avxvnni", "f16c"}), 8, 4, "vnni", 8, PSHUFB[8]),
    Isa("AVX-512", frozenset({"avx512bw"}), 16, 8, "pmadd", 7, PSHUFB[16]),
    Isa("AVX2", frozenset({"avx2", "f16c"}), 8, 4, "pmadd", 7, PSHUFB[8]),
    Isa("Arm dot product", frozenset({"dotprod"}), 4, 4, "arm", 7, TBL),
    Isa("portable", frozenset(), 4, 4, "portable", 7, None, has_halves=False),
)
ISAS = {isa.name: isa for isa in _KNOWN}


def target_processor() -> tuple[str, str]:
    """Return LLVM's name for the host and its features, unless Numba's variables restrict them."""
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if name == "generic" else _host_features()
    return name or binding.get_host_cpu_name(), features


def _host_features() -> str:
    try:
        listed: str = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system.
        listed = ""
    # Nor does it list Arm's dot product, but it enables that for any processor whose name it knows.
    if __cpu_features__.get("ASIMDDP") and binding.get_host_cpu_name() != "generic":
        return f"{listed},+dotprod".removeprefix(",")
    return listed


def best_isa(features: str) -> Isa:
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return next(isa for isa in ISAS.values() if isa.features <= present)


PROCESSOR, FEATURES = target_processor()
ISA = best_isa(FEATURES)
