"""Sizes at which a 32-bit offset wraps, or a grid's second axis would overflow."""

import pytest
import torch

import ringlet
from ringlet import ops
from ringlet.backends.reference.backend import REFERENCE
from ringlet.backends.registry import standing_in
from ringlet.check.harness.inputs import delta_inputs, lower_triangular, normal
from tests.support.library import error, needs_gpu

pytestmark = needs_gpu
MANY = 70_000


def spread(x):
    """A copy on the GPU whose last entry along the first axis starts past element 2**31."""
    step = -(-(2**31) // (len(x) - 1) // 64) * 64 + 64
    if torch.cuda.mem_get_info()[0] < 2 * step * len(x) * x.itemsize:
        pytest.skip("needs more free GPU memory")
    memory = torch.empty(step * (len(x) - 1) + x[0].numel(), dtype=x.dtype, device="cuda")
    return memory.as_strided(x.shape, (step, *x.stride()[1:])).copy_(x)


@pytest.mark.parametrize("rows, move", [(5, spread), (MANY, torch.Tensor.cuda)], ids=["far apart", "many"])
def test_gpu_agrees_with_cpu_to_the_last_row(rows, move):
    x, gain = normal(rows, 64).half(), normal(64)
    with standing_in(REFERENCE):
        weight = ringlet.quantize(normal(16, 64), "q4_0")
    calls = [
        (ops.fwht, x),
        (lambda x: ops.swiglu_fwht(x, x), x),
        (lambda x: ops.add_rms_norm(x, x, gain.to(x.device))[0], x),
        (lambda x: ops.matmul(x, weight.to(x.device)), x),
        (lambda x: ops.attention(*[x[:, None, None]] * 3), x),
        (lambda x: ops.attention(*[x.unflatten(1, (1, 2, 32))] * 3, causal=True), x),
        (lambda a: ops.solve_tri(a, a.mT), lower_triangular(rows, 8).half()),
    ]
    for function, given in calls:
        with standing_in(REFERENCE):  # the references, which round nothing
            theirs = function(given)
        ours = function(move(given))
        assert error(ours, theirs) < 3e-3 and error(ours[-1], theirs[-1]) < 3e-3


def test_the_delta_rule_with_tokens_far_apart():
    inputs, options = delta_inputs(1, 5, 1, 1, 16, 16, torch.float16), {"use_qk_l2norm_in_kernel": True}
    far = spread(inputs[0][0])[None]
    out, _ = ops.gated_delta_rule(far, far, far, *(x.cuda() for x in inputs[3:]), **options)
    assert error(out, ops.gated_delta_rule(*[inputs[0]] * 3, *inputs[3:], **options)[0]) < 3e-3


def test_the_delta_rule_with_many_sequences():
    inputs, options = delta_inputs(MANY, 2, 1, 2, 16, 16), {"use_qk_l2norm_in_kernel": True}
    joined, bounds = [x.flatten(0, 1)[None].cuda() for x in inputs], torch.arange(MANY + 1).cuda() * 2
    out, states = ops.gated_delta_rule(*joined, cu_seqlens=bounds, output_final_state=True, **options)
    wanted = ops.gated_delta_rule(*(x[-50:] for x in inputs), output_final_state=True, **options)
    assert error(out[0, -100:], wanted[0].flatten(0, 1)) < 3e-3 and error(states[-50:], wanted[1]) < 3e-3


def test_the_delta_rule_at_a_models_size():
    inputs, options = delta_inputs(1, 520, 16, 48, 128, 128, torch.float16), {"use_qk_l2norm_in_kernel": True}
    out, _ = ops.gated_delta_rule(*(x.cuda() for x in inputs), **options)
    assert error(out, ops.gated_delta_rule(*inputs, **options)[0]) < 3e-3
