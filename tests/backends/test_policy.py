"""The choice of a matmul's method, and of its tiles."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import synth_gguf
from ringlet.backends.base import Bucket
from ringlet.backends.common.targets import TARGETS
from ringlet.backends.triton.core.operands import takes_int8, takes_swizzled
from ringlet.backends.triton.matmul.policy import Method, choose, scratch_bytes
from ringlet.check.cases.matmul import product
from ringlet.engine.planning.budget import Budget, fit
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.quant import TYPES
from ringlet.weights import WeightFile
from tests.support.engines import absent_gpu, configured, new_plan, set_free_memory

GEMV, DP4A, INT8, GEMM, BLAS, UNPACKED_INT8 = Method


def gpu(target, **options):
    return configured(absent_gpu(target), **options).device


@pytest.mark.parametrize(
    ("device", "type_name", "methods"),
    [
        (gpu("sm_75"), "Q4_K", [GEMV, DP4A, DP4A, BLAS, BLAS]),
        (gpu("sm_75"), "BF16", [GEMV, GEMM, GEMM, BLAS, BLAS]),
        (gpu("sm_75", matmul="packed"), "Q2_0", [GEMV, DP4A, DP4A, DP4A, DP4A]),
        (gpu("sm_75", blas_min_batch=1024), "Q2_0", [GEMV, DP4A, DP4A, DP4A, BLAS]),
        (gpu("sm_90", matmul="fp16"), "Q4_K", [GEMV, DP4A, GEMM, GEMM, BLAS]),
        (gpu("sm_90"), "Q4_K", [GEMV, DP4A, GEMM, GEMM, UNPACKED_INT8]),
        (gpu("sm_90"), "Q5_K", [GEMV, DP4A, GEMM, GEMM, BLAS]),
        (gpu("sm_90", matmul="all-int8"), "Q8_0", [GEMV, DP4A, GEMM, GEMM, UNPACKED_INT8]),
        (gpu("sm_90", matmul="fp16"), "Q2_0", [GEMV, DP4A, GEMM, GEMM, BLAS]),
        (gpu("sm_89"), "Q2_0", [GEMV, GEMM, INT8, INT8, INT8]),
        (gpu("sm_89", blas_min_batch=64), "Q2_0", [GEMV, GEMM, INT8, BLAS, BLAS]),
        (gpu("gfx1100"), "Q4_K", [GEMV, GEMM, GEMM, GEMM, GEMM]),
        (gpu("sm_86", blas_min_batch=63), "Q4_K", [GEMV, GEMM, BLAS, BLAS, BLAS]),
        (gpu("sm_86", matmul="packed", blas_min_batch=2), "Q4_K", [GEMV, GEMM, GEMM, GEMM, GEMM]),
        (gpu("sm_90", matmul="blas", blas_min_batch=64), "Q4_K", [GEMV, BLAS, BLAS, BLAS, BLAS]),
    ],
)
def test_methods_by_token_count(device, type_name, methods):
    chosen = [choose(device, TYPES[type_name], n, 12288, 4096, 1024).method for n in (1, 2, 63, 64, 1024)]
    assert chosen == methods


def test_only_two_bit_weights_with_a_scale_for_each_unit_take_int8_tiles():
    taking = {
        name for name, kind in TYPES.items() if choose(gpu("sm_90"), kind, 8, 64, 1024, 1024).method == INT8
    }
    assert taking == {"Q2_0", "PQ2_0", "TQ2_0"}


@pytest.mark.parametrize("tokens", [8, 300])
def test_int8_tiles_need_a_wide_rotation(tokens):
    chosen = [
        choose(gpu("sm_90"), TYPES["Q2_0"], tokens, 12288, 4096, block).method for block in (1, 256, 1024)
    ]
    assert chosen == [GEMM, GEMM, INT8]


def test_ternary_weights_stay_packed_for_longer_on_the_h100():
    chosen = [choose(gpu("sm_90"), TYPES[name], 512, 12288, 4096).method for name in ("Q4_K", "Q2_0", "F16")]
    assert chosen == [BLAS, GEMM, BLAS]


@settings(max_examples=1000)
@given(
    st.builds(
        gpu,
        st.sampled_from(list(TARGETS)),
        matmul=st.sampled_from(["auto", "fp16", "all-int8", "packed", "blas"]),
        blas_scratch_mib=st.sampled_from([1, 3, 64, 512]),
    ),
    st.sampled_from(list(TYPES.values())),
    st.integers(1, 100) | st.integers(1, 100_000),
    st.integers(1, 300_000),
    st.integers(1, 20_000) | st.integers(262_100, 262_200),
    st.sampled_from([1, 1024]),
)
def test_the_bound_is_never_passed_and_the_operand_suits_the_method(device, kind, tokens, rows, width, block):
    method, n, m = choose(device, kind, tokens, rows, width, block)
    bound = device.config.blas_scratch_mib << 20
    assert 1 <= n <= tokens and 1 <= m <= rows
    scratch = min(
        scratch_bytes(device, kind, most, rows, width, block) for most in (tokens, tokens + 2048, 10**6)
    )
    if method == BLAS:
        assert 2 * m * width + 2 * n * width + 4 * n * m <= bound
        assert kind.name == "F16" or 2 * m * width <= scratch <= bound
    if kind.dtype is None:
        swizzled = kind.has_two_bit_units and block > 1 and takes_swizzled(device, tokens, width)
        assert (method == INT8 and tokens <= 64) == swizzled
        assert (takes_int8(device, tokens, width) and not swizzled) == (method in (GEMV, DP4A))
    if method == UNPACKED_INT8:
        assert (rows + tokens) * width < scratch <= bound


def test_slices_cover_the_product_within_the_bound_and_are_traced(kernel_backend, capsys):
    case = product("Q4_0", 300, 2048, 256, settings={"matmul": "blas", "blas_scratch_mib": 1, "trace": True})
    calls = [launch.args for launch in case.launches(kernel_backend) if launch.name == "blas"]
    assert max(sum(x.nbytes for x in call) for call in calls) <= 1 << 20
    assert sum(out.numel() for _, _, out in calls) == 300 * 256
    said = "matmul [256, 2048] by Q4_0 [300, 2048]: unpack + BLAS, 127 tokens by 114 rows at a time\n"
    assert capsys.readouterr().err == said


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("cap", "largest"), [(32, 32), (64, 64), (96, 64), (128, 128)])
def test_a_cap_rounds_down_to_a_tile_that_exists(target, cap, largest):
    triton = pytest.importorskip("triton")
    from ringlet.backends.triton.matmul.gemm import pick_tile

    w = SimpleNamespace(rows=4096, BITS=4, WIDTH=triton.language.constexpr(4096))
    capped = [pick_tile(w, tokens, gpu(target, max_tile=cap)) for tokens in range(2, 300)]
    free = [pick_tile(w, tokens, gpu(target)) for tokens in range(2, largest + 1)]
    assert {tile._replace(splits=1) for tile in capped} == {tile._replace(splits=1) for tile in free}
    assert max(tile.tokens for tile in capped) <= largest


def test_the_budget_counts_the_scratch_and_a_runner_keeps_just_one(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    synth_gguf.write(path := tmp_path / "model.gguf", synth_gguf.SHAPES["qwen35-tiny"], "Q2_0", 256, seed=0)
    set_free_memory(monkeypatch, lambda self: 600 << 20)
    packed, blas = (
        new_plan(WeightFile(path), configured(absent_gpu("sm_75"), matmul=name))
        for name in ("packed", "auto")
    )
    scratch, (without, within) = 2 * 2048 * 256, (fit(plan, None, 1) for plan in (packed, blas))
    queries = 2 * 513 * 512  # Attention needs this much in either plan, for a prefill and one decode.
    assert packed.stages[0].scratch_bytes(1, 512) == queries
    assert without.pages - within.pages == round((scratch - queries) / blas.stages[0].page_bytes)

    runner = ModelRunner(blas, Budget(128, 2, 1, 64))
    launches = [launch for _, launch in runner.backbones(Bucket(0, 64))[0].launches]
    storages = [launch.args[1].untyped_storage() for launch in launches if launch.name == "unpack_rows"]
    assert {(storage.data_ptr(), storage.nbytes()) for storage in storages} == {
        (storages[0].data_ptr(), scratch)
    }
