import pytest
import torch
from torch.nn.functional import rms_norm

from ringlet import ops
from ringlet.check.harness.inputs import normal
from tests.support.library import TOLERANCES, error, every_dtype, exact


def expected(x, residual, weight, eps=1e-6):
    return rms_norm(x + residual, weight.shape, weight, eps), x + residual


@every_dtype
@pytest.mark.parametrize("shape", [(1,), (2, 3, 77), (2, 5120), (2, 17000), (1, 140000)], ids=str)
def test_values(shape, dtype, place):
    inputs = [normal(*size, seed=i).to(place, dtype) for i, size in enumerate([shape, shape, shape[-1:]])]
    results = ops.add_rms_norm(*inputs, eps=0.1)
    for result, wanted in zip(results, expected(*map(exact, inputs), 0.1), strict=True):
        assert result.dtype == dtype and error(result, wanted) < TOLERANCES[dtype]


def test_squares_past_fp16_and_a_weight_of_another_type(place):
    x, weight = (3000 * normal(2, 96)).to(place, torch.float16), normal(192).to(place)[::2]
    assert error(ops.add_rms_norm(x, x, weight)[0], expected(exact(x), exact(x), exact(weight))[0]) < 3e-3


@pytest.mark.parametrize("width", [100, 17000])
@pytest.mark.parametrize("out, sum_out", [(0, 1), (1, 0), (0, None), (None, 0), (2, 1)])
def test_an_output_may_be_exactly_an_input(out, sum_out, width, place):
    thirds, weight = normal(2, 3 * width).to(place).chunk(3, -1), normal(width, seed=1).to(place)
    wanted = expected(exact(thirds[0]), exact(thirds[1]), exact(weight))
    given = [None if i is None else thirds[i] for i in (out, sum_out)]
    results = ops.add_rms_norm(*thirds[:2], weight, out=given[0], sum_out=given[1])
    for result, tensor, values in zip(results, given, wanted, strict=True):
        assert (tensor is None or result is tensor) and error(result, values) < 1e-5


OVERLAPS = {
    "`out` overlaps `x`": lambda memory: {"out": memory[1:65].view(8, 8)},
    "`sum_out` overlaps `x`": lambda memory: {"sum_out": memory[:64].view(8, 8).T},
    "`sum_out` overlaps `residual`": lambda memory: {"sum_out": memory[163:227].view(8, 8)},
    "`out` overlaps `weight`": lambda memory: {"out": memory[290:354].view(8, 8)},
    "`sum_out` overlaps `out`": lambda memory: dict.fromkeys(["out", "sum_out"], memory[:64].view(8, 8)),
    "`out` overlaps itself": lambda memory: {"out": memory[380:388].expand(8, 8)},
}


@pytest.mark.parametrize("message", OVERLAPS)
def test_other_overlap_is_refused_before_anything_is_written(message):
    memory = normal(400)
    x, residual, weight = memory[:64].view(8, 8), memory[100:164].view(8, 8), memory[300:308]
    with pytest.raises(ValueError, match=message):
        ops.add_rms_norm(x, residual, weight, **OVERLAPS[message](memory))
    assert torch.equal(memory, normal(400))


def test_gradients(place):
    inputs = [normal(*shape, seed=i) for i, shape in enumerate([(2, 3, 50), (2, 3, 50), (50,)])]
    grads = [normal(2, 3, 50, seed=seed) for seed in (5, 6)]
    ours, theirs = [x.to(place).requires_grad_() for x in inputs], [exact(x).requires_grad_() for x in inputs]
    actual = torch.autograd.grad(ops.add_rms_norm(*ours, eps=0.1), ours, [g.to(place) for g in grads])
    wanted = torch.autograd.grad(expected(*theirs, 0.1), theirs, [exact(g) for g in grads])
    assert all(error(a, b) < 1e-5 for a, b in zip(actual, wanted, strict=True))


def test_autograd_notices_that_an_output_was_written(place):
    x, weight = normal(2, 8).to(place), torch.ones(8, device=place)
    loss = (x * weight.clone().requires_grad_()).sum()
    ops.add_rms_norm(x, x, weight, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
