"""The cases of `ringlet check`, on a GPU or in the interpreter."""

from dataclasses import replace

import pytest
import torch

from ringlet.backends.common.targets import TARGETS
from ringlet.check.cases import CASES
from ringlet.check.cases.matmul import normed_product, product
from ringlet.check.trial import attempt, mutate, skip_reason
from tests.support.engines import imitating
from tests.support.kernels import KERNELS, each_case

# These take a third of the interpreter's time, and quicker cases launch the same kernels.
SLOW = {
    "attention, llama",
    "attention, q5_1 keys, q5_0 values",
    "attention, q5_0 keys, q4_1 values",
    "delta, heads of 128",
    "dp4a Q4_K",
    "dp4a, huge activations",
    "dp4a, tiny activations",
    "gemm IQ2_S",
    "gemm IQ4_XS",
    "latent attention",
    "latent attention, q8_0 keys, q4_1 latents",
    "latent attention, rank 512",
    "ops.matmul, 4 tokens",
    "selective scan",
    "selective scan, heads of 48",
}


@each_case(on_gpu=torch.cuda.is_available(), offloads=True, slow=SLOW)
def test_kernels_agree_with_float64(name, kernel_backend):
    if reason := skip_reason(CASES[name], kernel_backend):
        pytest.skip(reason)
    outcome = attempt(CASES[name], kernel_backend)
    assert outcome.passed, outcome


@pytest.mark.targets
@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("sm_75", "add + norm into matmuls, 18"),
        ("sm_75", "attention, heads of 80"),
        ("gfx1100", "attention, heads of 512"),
        ("gfx1100", "attention, f32 keys, f16 values"),
        ("gfx1100", "latent attention, rank 512"),
        ("gfx942", "gemv, long rows"),
        ("gfx942", "gemm, ragged tiles"),
    ],
)
def test_the_choices_of_other_cards_agree_too(target, name, kernel_backend):
    outcome = attempt(CASES[name], imitating(kernel_backend, TARGETS[target]))
    assert outcome.passed, outcome


@pytest.mark.parametrize(
    ("name", "height", "units", "steps"), [("Q2_0", 9, 150, 2), ("PTQ1_0", 9, 150, 2), ("Q1_0", 70, 80, 3)]
)
def test_a_gemv_that_loads_steps_early_agrees(name, height, units, steps, kernel_backend):
    if kernel_backend.is_cuda and not kernel_backend.device.overlaps_launches:
        pytest.skip("This GPU has no programmatic dependent launch.")
    case = product(name, height, 64 * units, 1)
    backend = kernel_backend.with_device(overlaps_launches=True, processors=1)
    gemv = case.launches(backend)[-1]
    assert steps == gemv.args[gemv.kernel.arg_names.index("tile")].EARLY
    assert attempt(case, backend).passed


def test_the_cases_of_the_gemv_reach_the_tiles_that_they_name(kernel_backend):
    def launches(name):
        return CASES[name].launches(imitating(kernel_backend, TARGETS["sm_90"]).with_device(processors=4))

    tile, fused = launches("gemv, teams")[-1].args[1], launches("gemv, three types")[1]
    assert tile.TEAMS == 4 and tile.RAGGED
    assert len(fused.parts) == 3 and fused.options["num_warps"] == 4
    assert launches("gemv, floats by more tokens")[-1].name == "float_gemv"


@pytest.mark.parametrize(
    ("processors", "height", "first"), [(4, 260, 209), (4, 300, 224), (8, 520, 418), (1, 120, 56)]
)
def test_a_norm_prefetches_the_second_wave_of_the_gemv(
    processors, height, first, kernel_backend, monkeypatch
):
    """A row has 2,560 bytes of codes. The rows move up where the matrix ends too soon."""
    if kernel_backend.is_cuda and not kernel_backend.device.overlaps_launches:
        pytest.skip("This GPU has no programmatic dependent launch.")
    case = normed_product("Q4_K", height, 5120)
    backend = kernel_backend.with_device(overlaps_launches=True, processors=processors)
    assert case.launches(backend)[0].name == "add_rms_norm"
    monkeypatch.setattr("ringlet.backends.triton.matmul.gemv.PREFETCHED_BYTES", 0)
    norm, gemv = case.launches(backend)
    prefetch, w = norm.parts[1], gemv.args[0]
    for plane, size, whole in zip(*prefetch.args, (w.codes, w.blocks, w.groups), strict=True):
        assert plane.data_ptr() == whole[first].data_ptr() and size == whole[:51].numel()
    assert prefetch.grid == (max(processors // 4, 1),) and attempt(case, backend).passed


def test_a_down_projection_reads_its_routes_early_only_after_a_gate_and_up(kernel_backend):
    def reads_early(name):
        (down,) = (x for x in CASES[name].launches(kernel_backend) if x.name == "moe_down_gemv")
        return down.args[-1]

    assert reads_early("experts beside a shared expert") and not reads_early("experts, down")


@pytest.mark.parametrize("kernel", [*sorted(KERNELS), "blas"])
def test_a_doubled_kernel_fails_the_smallest_case_that_it_serves(kernel, cases_by_size, kernel_backend):
    if kernel == "int8_wgmma" and not kernel_backend.is_cuda:
        pytest.skip("The interpreter runs no Gluon.")
    launching = (case for case, kernels in cases_by_size if kernel in kernels)
    outcomes = (attempt(case, kernel_backend, kernel.__eq__) for case in launching)
    assert not next(outcome for outcome in outcomes if outcome.doubled).passed


@pytest.fixture(scope="module")
def cases_by_size(kernel_backend):
    """Only the cases of `make test` are listed, so a kernel that none of them launches fails above."""

    def programs(launches):
        return sum(torch.Size(getattr(launch, "grid", ())).numel() for launch in launches)

    bound = [
        (case.launches(kernel_backend), case)
        for name, case in CASES.items()
        if not (case.gpu_only or case.repeats or name in SLOW)
    ]
    bound.sort(key=lambda pair: programs(pair[0]))
    return [(case, {launch.name for launch in launches}) for launches, case in bound]


def test_doubling_the_other_kernels_changes_nothing(kernel_backend):
    """`rescale_tokens` is launched too, and has nothing to do."""
    verdicts = {kernel: outcome.passed for kernel, outcome in mutate(CASES["blas Q4_0"], kernel_backend)}
    assert verdicts == {None: True, "elementwise": False, "unpack_rows": False, "blas": False}


@pytest.mark.parametrize("name", ["norm, 1", "ops.fwht, fp32"])
def test_an_unwritten_output_fails(name, kernel_backend, monkeypatch):
    from ringlet.backends.triton.core.launch import KernelLaunch

    assert attempt(CASES[name], kernel_backend).passed  # and leaves its answer in freed memory
    monkeypatch.setattr(KernelLaunch, "__call__", lambda launch: None)
    assert not attempt(replace(CASES[name], tolerance=1e9), kernel_backend).passed
