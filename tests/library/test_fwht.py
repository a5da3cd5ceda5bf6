import pytest
import torch
from torch.nn.functional import silu

from ringlet import ops
from ringlet.check.harness.inputs import normal, random_signs
from tests.support.library import TOLERANCES, error, every_dtype, exact, sylvester


@pytest.mark.parametrize("block", [2**power for power in range(16)])
def test_every_power_of_two(block, place):
    x = normal(3, block)
    assert error(ops.fwht(x.to(place)), sylvester(exact(x), block) * block**-0.5) < 1e-5


@every_dtype
@pytest.mark.parametrize("width, block", [(192, 64), (6, 2), (3072, 1024)])
def test_blocks_signs_and_scale(width, block, dtype, place):
    x, signs = normal(2, 3, width).to(dtype), random_signs(width)
    y = ops.fwht(x.to(place), block=block, signs=signs.to(place, torch.int8), scale=0.25)
    assert y.dtype == dtype
    assert error(y, sylvester(exact(x) * signs, block) / 4) < TOLERANCES[dtype]


VIEWS = {
    "columns": lambda x: x[..., 3:67],
    "every other": lambda x: x[..., ::2],
    "transposed": lambda x: x[..., :64].transpose(0, 1),
    "vector": lambda x: x[1, 2, :64],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_in_place_touches_nothing_else(view, place):
    whole = normal(3, 7, 128).to(place)
    expected = exact(whole)
    view(expected).copy_(sylvester(view(expected), 64) / 8)
    assert error(ops.fwht(view(whole)), view(expected)) < 1e-5
    x = view(whole)
    assert ops.fwht(x, out=x) is x
    assert error(whole, expected) < 1e-5


@pytest.mark.parametrize("block", [64, 16384])
def test_gradient(block, place):
    x, grad = normal(2, block).to(place).requires_grad_(), normal(2, block, seed=1)
    signs = random_signs(block)
    ops.fwht(x, signs=signs.to(place), scale=2).backward(grad.to(place))
    assert error(x.grad, 2 * signs * sylvester(exact(grad), block)) < 1e-5


def test_the_fallback_is_announced_once(kernel_place, capsys):
    pytest.importorskip("ringlet.backends.triton.library")._note_fallback.cache_clear()
    ops.fwht(torch.ones(8192, device=kernel_place))
    assert not capsys.readouterr().err
    for _ in range(2):
        ops.fwht(torch.ones(16384, device=kernel_place))
    assert capsys.readouterr().err.count("falling back") == 1


@every_dtype
@pytest.mark.parametrize("width, block", [(576, 64), (8192, None), (16384, None)])
def test_swiglu_of_two_halves_and_its_gradients(width, block, dtype, place):
    fused, signs, size = normal(3, 2 * width).to(dtype), random_signs(width), block or width
    ours, theirs = fused.to(place).requires_grad_(), exact(fused).requires_grad_()
    grad = normal(3, width, seed=1)
    y = ops.swiglu_fwht(*ours.chunk(2, -1), block=block, signs=signs.to(place))
    gate, up = theirs.chunk(2, -1)
    expected = sylvester(silu(gate) * up * signs, size) * size**-0.5
    y.backward(grad.to(y)), expected.backward(exact(grad))
    assert error(y, expected) < TOLERANCES[dtype]
    assert error(ours.grad, theirs.grad) < TOLERANCES[dtype]


def test_a_product_past_fp16_is_not_rounded(place):
    gate = torch.zeros(64, dtype=torch.float16, device=place)
    gate[0] = 400
    assert ops.swiglu_fwht(gate, gate).tolist() == [400 * 400 / 8] * 64
