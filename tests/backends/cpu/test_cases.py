"""The cases of `ringlet check`, on the CPU's kernels."""

import pytest

from ringlet.check.cases import CASES
from ringlet.check.trial import attempt, mutate
from tests.support.kernels import each_case

MUTATED = {
    "gemm Q4_K": {"elementwise_rows", "packed_tiles"},
    "gemv F16": {"elementwise_rows", "float_tiles"},
    "experts, down": {"elementwise_rows", "rank_experts", "batch_pairs", "packed_batches", "mix_rows"},
    "embed Q2_0": {"look_up"},
    "add + norm, 18": {"add_norm_rows", "elementwise_rows"},
    "attention, heads of 80": {"append_token", "attend_many_queries", "attend_one_query"},
    "delta, between slots": {"compute_gates", "convolve_heads", "delta_strips"},
    "sample": {"sample_token"},
    "ops.solve_tri, fp32": {"substitute"},
}


@each_case(slow={"gemm IQ2_S", "gemm IQ4_XS", "gemm PTQ1_0"})
def test_kernels_serve_and_agree_with_float64(name, cpu_backend):
    outcome = attempt(CASES[name], cpu_backend)
    assert outcome.passed and outcome.kernels, outcome


@pytest.mark.parametrize("name", MUTATED)
def test_doubling_any_of_a_cases_kernels_fails_it(name, cpu_backend):
    verdicts = {kernel: outcome.passed for kernel, outcome in mutate(CASES[name], cpu_backend)}
    assert verdicts == {None: True} | dict.fromkeys(MUTATED[name], False)
