import pytest
import torch

from ringlet.errors import InputError
from ringlet.quant import TYPES
from ringlet.quant.quantizers import quantize

WEIGHTS = torch.randn(2, 3, 256, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_float_types_only_round(name):
    expected = WEIGHTS.to(getattr(torch, TYPES[name].dtype)).float().view(6, 256)
    assert torch.equal(quantize(WEIGHTS, name).dequantize(), expected)


# Q4_0's codes run from -8 to 7, so a weight at the short end may be a whole step away.
@pytest.mark.parametrize(
    ("name", "bound"), [("Q8_0", 0.5 / 127), ("Q4_0", 1 / 8), ("Q2_0", 0.5), ("PQ2_0", 0.5)]
)
def test_errors_stay_within_a_share_of_the_blocks_peak(name, bound):
    blocks = WEIGHTS.view(-1, TYPES[name].block)
    errors = quantize(WEIGHTS, name).dequantize().view_as(blocks) - blocks
    assert (errors.abs() / blocks.abs().amax(-1, keepdim=True)).max() < bound + 1e-3


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q2_0", "PQ2_0"])
def test_zero_blocks_stay_zero(name):
    assert torch.equal(quantize(torch.zeros(1, 128), name).dequantize(), torch.zeros(1, 128))


@pytest.mark.parametrize("name", ["Q2_0", "PQ2_0"])
def test_ternary_weights_are_kept_exactly(name):
    ternary = WEIGHTS[0].round().clamp(-1, 1) * torch.tensor([[0.25], [3.0], [1.5]])
    assert torch.equal(quantize(ternary.bfloat16(), name).dequantize(), ternary)


def test_refusals():
    with pytest.raises(InputError, match="cannot quantize to Q4_K; choose one of F32"):
        quantize(WEIGHTS, "Q4_K")
    with pytest.raises(InputError, match="multiple of 64 wide, not 96"):
        quantize(WEIGHTS[..., :96], "Q2_0")
