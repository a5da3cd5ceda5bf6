import gguf
import numpy as np
import pytest
import torch

from ringlet.errors import InputError
from ringlet.quant import TYPES
from ringlet.quant.quantizers import QUANTIZERS, quantize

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


@pytest.mark.parametrize("name", QUANTIZERS)
def test_zero_blocks_stay_zero(name):
    assert torch.equal(quantize(torch.zeros(1, 256), name).dequantize(), torch.zeros(1, 256))


@pytest.mark.parametrize("name", ["Q2_0", "PQ2_0"])
def test_ternary_weights_are_kept_exactly(name):
    ternary = WEIGHTS[0].round().clamp(-1, 1) * torch.tensor([[0.25], [3.0], [1.5]])
    assert torch.equal(quantize(ternary.bfloat16(), name).dequantize(), ternary)


def test_refusals():
    with pytest.raises(InputError, match="cannot quantize to IQ4_XS; choose one of F32"):
        quantize(WEIGHTS, "IQ4_XS")
    with pytest.raises(InputError, match="multiple of 64 wide, not 96"):
        quantize(WEIGHTS[..., :96], "Q2_0")


# These are the relative errors of `ggml_quantize_chunk` in llama.cpp's build 9222, on the samples below.
LLAMA_CPP_ERRORS = {
    "Q6_K": (0.01794, 0.02523, 0.009895),
    "Q5_K": (0.03626, 0.04674, 0.01101),
    "Q4_K": (0.07153, 0.09179, 0.022),
    "Q3_K": (0.1513, 0.1912, 0.0853),
    "Q2_K": (0.2989, 0.3531, 0.09593),
}


@pytest.mark.parametrize("name", LLAMA_CPP_ERRORS)
def test_k_quants_err_no_more_than_llama_cpps(name, monkeypatch):
    monkeypatch.setattr("ringlet.quant.k_quants.CPU_SLICE_WEIGHTS", 50 * 256)
    rng, shape = np.random.RandomState(0), (32, 1024)
    samples = 0.02 * rng.standard_normal(shape), rng.standard_t(3, shape), rng.uniform(1, 2, shape)
    for x, limit in zip(samples, LLAMA_CPP_ERRORS[name], strict=True):
        blocks = quantize(torch.from_numpy(x).float(), name).blocks.numpy()
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
        assert np.linalg.norm(values - x) / np.linalg.norm(x) <= limit
