import gguf
import numpy as np
import pytest
import torch

from benchmarks import synth_gguf
from ringlet.quant import TYPES, Packed

ROWS, WIDTH = 5, 768
BLOCK_TYPES = [name for name, entry in TYPES.items() if entry.dtype is None]


def random_packed(name):
    """Every bit is random, but for the fp16 fields, which are finite and of either sign."""
    rng, entry = np.random.default_rng(0), TYPES[name]
    blocks = rng.integers(0, 256, (ROWS * WIDTH // entry.block, entry.block_bytes), np.uint8)
    for offset in synth_gguf.TYPES[name].scales:
        blocks[:, offset : offset + 2] = rng.standard_normal((len(blocks), 1)).astype("<f2").view(np.uint8)
    return Packed(entry, torch.from_numpy(blocks).view(ROWS, -1))


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_K", "Q6_K"])
def test_dequantize_equals_the_gguf_package_bit_for_bit(name):
    packed = random_packed(name)
    assert gguf.GGMLQuantizationType[name] == packed.type.id
    expected = gguf.dequantize(packed.blocks.numpy(), gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(packed.dequantize().numpy().view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("name", ["Q2_0", "PQ2_0"])
def test_two_bit_codes_are_consecutive_and_lowest_first(name):
    block = torch.full((1, TYPES[name].block_bytes), 0b01_01_01_01, dtype=torch.uint8)
    block[0, :3] = torch.tensor([0x00, 0x38, 0b11_10_01_00])  # the scale is 0.5
    block[0, -1] = 0b00_01_01_10
    zeros = [0] * (TYPES[name].block - 8)
    assert Packed(TYPES[name], block).dequantize().tolist() == [[-0.5, 0, 0.5, 1, *zeros, 0.5, 0, 0, -0.5]]


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_planes_mean_what_the_table_says(name):
    packed, entry = random_packed(name), TYPES[name]
    planes = entry.split(packed.blocks)
    assert (planes.codes.dtype, planes.scales.dtype) == (torch.uint8, torch.float16)
    assert planes.codes.max() == 2**entry.bits - 1
    assert (planes.group_scales is not None, planes.mins is not None) == (entry.two_level, entry.has_min)

    def spread(plane, over, absent):
        return absent if plane is None else plane.float().repeat_interleave(over, -1)

    scale = spread(planes.scales, entry.block, 1) * spread(planes.group_scales, entry.group, 1)
    minimum = spread(planes.mins, entry.block, 0) * spread(planes.group_mins, entry.group, 0)
    assert torch.equal((planes.codes.float() - entry.zero) * scale - minimum, packed.dequantize())


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_join_undoes_split(name):
    entry, blocks = TYPES[name], random_packed(name).blocks
    for part in (blocks, blocks[1:2, : entry.block_bytes], blocks[:0]):
        assert torch.equal(entry.join(entry.split(part)), part)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_work_stays_on_the_blocks_device(name):
    entry, blocks = TYPES[name], random_packed(name).blocks.to("meta")
    assert Packed(entry, blocks).dequantize().is_meta
    assert entry.join(entry.split(blocks)).is_meta


def test_rows_are_sliced_without_a_copy():
    packed = random_packed("Q6_K")
    part = packed[1:3]
    assert (part.rows, part.width, part.nbytes) == (2, WIDTH, 2 * 3 * 210)
    assert part.blocks.data_ptr() == packed.blocks[1].data_ptr()
    assert torch.equal(part.dequantize(), packed.dequantize()[1:3])
    assert torch.equal(packed[torch.tensor([4, 0])].dequantize(), packed.dequantize()[[4, 0]])
