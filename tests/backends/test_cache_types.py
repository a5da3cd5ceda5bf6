import gguf
import pytest
import torch

from ringlet.backends.common.context import torch_dtype
from ringlet.backends.common.kv_cache import decode, encode, pack_codes
from ringlet.check.harness.inputs import normal
from ringlet.quant.cache_types import CACHE_TYPES

QUANTIZED = [name for name, kind in CACHE_TYPES.items() if kind.bits]


@pytest.mark.parametrize("name", QUANTIZED)
def test_values_and_sizes_are_those_of_gguf(name):
    x, kind, theirs = normal(6, 96), CACHE_TYPES[name], gguf.GGMLQuantizationType[name.upper()]
    x[0, :32] = 0
    blocks, planes = gguf.quantize(x.numpy(), theirs), encode(kind, x)
    assert torch.equal(decode(kind, planes), torch.from_numpy(gguf.dequantize(blocks, theirs)))
    assert [(plane.shape[1], plane.dtype) for plane in planes] == [
        (n, torch_dtype(dtype)) for n, dtype in kind.planes(96)
    ]
    assert sum(plane.nbytes for plane in planes) == blocks.nbytes


def test_every_pair_of_q8_codes_widens_exactly(kernel_backend):
    """Each pair stands in both halves of a word."""
    from tests.support.vector_copy import copy_vectors

    codes = torch.cartesian_prod(*[torch.arange(-128, 128)] * 2).repeat(1, 2).view(1, 1, -1, 256)
    planes = pack_codes(CACHE_TYPES["q8_0"], (codes + 128).byte(), torch.ones(1, 1, 1024, 8).half())
    assert torch.equal(copy_vectors(kernel_backend, planes, CACHE_TYPES["q8_0"]), codes.float())
