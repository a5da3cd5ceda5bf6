"""The GPU architectures that every kernel is compiled for. A new one is an entry here."""

from functools import cache
from typing import NamedTuple

from ringlet.config import read_variable


class Target(NamedTuple):
    name: str
    processors: int  # SMs or compute units on a typical card
    shared_memory: int  # bytes that one program may use
    matrix_instruction: str | None  # what `tl.dot` becomes; None where it uses no matrix core
    lanes: int = 32
    blas_min_batch: int | None = None  # tokens from which unpacking for cuBLAS beats the packed kernels
    dp4a_max_batch: int = 1  # tokens up to which dp4a beats the matrix cores
    int8_cores: bool = False  # whether the matmuls on the int8 matrix cores are taken

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 75; 0 for AMD."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0


_KNOWN = (
    Target("sm_75", 40, 64 << 10, None, blas_min_batch=64),
    Target("sm_80", 108, 163 << 10, "mma.sync", int8_cores=True),
    Target("sm_86", 82, 99 << 10, "mma.sync", int8_cores=True),
    Target("sm_89", 128, 99 << 10, "mma.sync", int8_cores=True),
    Target("sm_90", 132, 227 << 10, "mma", blas_min_batch=512, dp4a_max_batch=4, int8_cores=True),
    Target("sm_120", 170, 99 << 10, "mma.sync", int8_cores=True),
    Target("gfx90a", 104, 64 << 10, "v_mfma", lanes=64),
    Target("gfx942", 304, 64 << 10, "v_mfma", lanes=64),
    Target("gfx1100", 48, 64 << 10, "v_wmma"),
    Target("gfx1201", 32, 64 << 10, "v_wmma"),
)
TARGETS = {target.name: target for target in _KNOWN}


def nearest_target(architecture: str) -> Target:
    """Return the target whose kernel choices suit an architecture. One with no matrix cores gets Turing's."""
    if architecture in TARGETS:
        return TARGETS[architecture]
    if architecture.startswith("sm_"):
        return TARGETS["sm_80" if int(architecture[3:]) >= 80 else "sm_75"]
    if architecture.startswith(("gfx908", "gfx94", "gfx95")):
        return TARGETS["gfx942"]
    return TARGETS["gfx1100" if architecture.startswith(("gfx11", "gfx12")) else "sm_75"]


@cache
def imitated_target() -> Target | None:
    """Return the target that `RINGLET_IMITATE` names. It shapes compiled code, so it holds for a process."""
    target: Target | None = read_variable("imitate", TARGETS)
    return target
