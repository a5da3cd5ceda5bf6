import pickle

import gguf
import pytest
import torch

import ringlet
from ringlet.backends.registry import standing_in
from ringlet.check.harness.inputs import normal
from ringlet.quant.quantizers import QUANTIZERS
from tests.support.engines import absent_gpu
from tests.support.library import error


@pytest.mark.parametrize("shape", [(96,), (5, 96), (2, 3, 5, 96)], ids=str)
@pytest.mark.parametrize("name", ["q8_0", "q5_1", "q5_0", "q4_1", "Q4_0", "f16"])
def test_blocks_and_values_are_those_of_gguf(name, shape, place):
    x, kind = normal(*shape), gguf.GGMLQuantizationType[name.upper()]
    packed, blocks = ringlet.quantize(x.to(place), name), gguf.quantize(x.numpy(), kind)
    assert (packed.shape, packed.device, packed.type.name) == (shape, place, kind.name)
    assert packed.blocks.shape[:-1] == shape[:-1]
    assert packed.blocks.cpu().numpy().tobytes() == blocks.tobytes()
    assert torch.equal(packed.to("cpu").dequantize(), torch.from_numpy(gguf.dequantize(blocks, kind)))


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_matrix_is_held_once_and_owes_nothing_to_its_source(name, place):
    x = normal(16, 256).to(place)
    packed = ringlet.quantize(x, name)
    assert packed.nbytes <= 1.05 * packed.type.nbytes(x.numel())
    before = packed.dequantize().clone()
    x.zero_(), packed.dequantize().zero_()
    assert torch.equal(packed.dequantize(), before)


def test_rotation_tames_outliers_and_is_undone(place):
    x = normal(8, 256).to(place)
    x[:, ::32] *= 12
    plain, rotated = (ringlet.quantize(x, "q4_0", rotate=block).dequantize() for block in (None, 128))
    assert error(rotated, x) < 0.8 * error(plain, x)


@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (2, 0, 64)], ids=str)
def test_empty(shape, place):
    assert ringlet.quantize(torch.ones(shape, device=place), "q8_0").dequantize().shape == shape


@pytest.mark.parametrize("shape", [(19, 64), (1, 2, 3, 64)])
def test_a_pickle_loads_on_another_device(shape):
    with standing_in(absent_gpu("sm_90")):
        packed = ringlet.quantize(normal(*shape), "q8_0", rotate=32)
        stored, expected = pickle.dumps(packed), packed.dequantize()
    assert torch.equal(pickle.loads(stored).dequantize(), expected)
