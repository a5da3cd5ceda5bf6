"""Each instruction set's form: its primitives bit for bit, and every kernel over it."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from ringlet.backends.cpu.compiler.instructions import F32, I16, I32, Instructions, vector
from ringlet.backends.cpu.core.isa import ISA, ISAS, LANES
from ringlet.check.cases import CASES

HOST = {feature[1:] for feature in get_host_cpu_features().split(",") if feature.startswith("+")}
RESTRICTIONS = {  # to an old processor, and its features
    "AVX-VNNI": ("alderlake", "+avx2,+fma,+f16c,+avxvnni"),
    "AVX-512": ("skylake-avx512", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512dq"),
    "AVX2": ("haswell", "+avx2,+fma,+f16c"),
    "portable": ("generic", ""),
}


def runnable(names):
    def marks(name):
        return pytest.mark.skipif(not ISAS[name].features <= HOST, reason=f"this CPU lacks {name}")

    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in names])


def on_vectors(emit, element, source, out):
    """Row `i` of `out` becomes `emit(builder, the vectors of source[i])`."""
    count = source[0].size // LANES

    @intrinsic
    def apply(_, source, out):
        def lower(context, b, signature, addresses):
            start = b.inttoptr(addresses[0], vector(element).as_pointer())
            result = emit(b, [b.load(b.gep(start, [I32(i)]), align=1) for i in range(count)])
            b.store(result, b.inttoptr(addresses[1], result.type.as_pointer()), align=1)

        return numba.void(source, out), lower

    @numba.njit
    def run(source, out):
        for i in range(len(source)):
            apply(source[i].ctypes.data, out[i].ctypes.data)

    run(source.view(np.uint8), out.view(np.uint8))
    return out


@runnable(ISAS)
@pytest.mark.parametrize("bits", [2, 4, 6, 8])
def test_the_dot_product_is_exact_up_to_the_largest_codes(name, bits):
    random = np.random.default_rng(0)
    codes, x = random.integers(2**bits, size=(9, 8, LANES, 4)), random.integers(-127, 128, (9, 8, LANES, 4))
    codes[:2], x[0], x[1] = 2**bits - 1, 127, -127

    def emit(b, rows):
        form = Instructions(*ISAS[name])
        return form.dot(b, range(8), lambda quad: rows[quad], lambda quad: [rows[8 + quad]], bits)[0]

    words = np.concatenate([codes, x], 1).astype(np.uint8).view(np.int32)
    assert np.array_equal(
        on_vectors(emit, I32, words, np.empty((9, LANES), np.int32)), (codes * x).sum((1, 3))
    )


@runnable(ISAS)
@pytest.mark.parametrize("entries", [8, 16])
def test_each_byte_finds_its_entry(name, entries):
    random = np.random.default_rng(0)
    table, codes = random.integers(256, size=entries), random.integers(entries, size=(9, 4 * LANES))
    found = on_vectors(
        lambda b, rows: Instructions(*ISAS[name]).look_up(b, table.tolist(), *rows),
        I32,
        codes.astype(np.uint8).view(np.int32),
        np.empty_like(codes, np.uint8),
    )
    assert np.array_equal(found, table[codes])


def test_halves_without_the_hardware_round_as_it_does():
    form, halves = (
        Instructions(*ISAS["portable"]),
        np.arange(65536, dtype=np.uint16).view(np.float16).reshape(-1, LANES),
    )
    widened = on_vectors(
        lambda b, rows: form.widen_halves(b, *rows), I16, halves, np.empty_like(halves, "f4")
    )
    np.testing.assert_array_equal(widened, torch.from_numpy(halves).float())

    # Every half, the ties between neighbours, and the floats on both sides of those.
    finite = np.sort(widened[np.isfinite(widened)])
    ties = np.append(finite[1:] / 2 + finite[:-1] / 2, np.float32(65520))
    nudged = (np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf))
    floats = np.concatenate([widened.ravel(), ties, *nudged, ties * 1e5, ties * 1e-30]).reshape(-1, LANES)
    narrowed = on_vectors(
        lambda b, rows: form.narrow_halves(b, *rows), F32, floats, np.empty_like(floats, "f2")
    )
    np.testing.assert_array_equal(narrowed, torch.from_numpy(floats).half())


def run_restricted(arguments, processor, features, cache):
    variables = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(cache)}
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.targets
@pytest.mark.exhaustive
@runnable(RESTRICTIONS)
def test_the_cases_pass_in_this_form(name, tmp_path):
    if ISAS[name] is ISA:
        pytest.skip("the other tests run in it")
    names = [name for name, case in CASES.items() if not case.repeats]
    report = run_restricted(
        ["-m", "ringlet", "check", *names, "--device", "cpu"], *RESTRICTIONS[name], tmp_path
    )
    assert f"CPU, {name}\n" in report


@pytest.mark.targets
def test_every_kernel_compiles_for_arm(tmp_path):
    report = run_restricted(["-m", "tests.backends.cpu.compile_for_arm"], "generic", "", tmp_path)
    sdots = {kernel: int(count) for kernel, count in map(str.split, report.splitlines())}
    assert min(sdots.pop("packed_tiles"), sdots.pop("packed_batches")) >= 32  # eight quads, in four registers
    assert {"rope_token", "delta_strips"} < sdots.keys() and not any(sdots.values())
