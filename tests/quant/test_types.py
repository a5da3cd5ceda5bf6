import gguf
import numpy as np
import pytest
import torch

from ringlet.quant import TYPES, Coding, Packed

ROWS, WIDTH = 5, 768
BLOCK_TYPES = [name for name, entry in TYPES.items() if entry.dtype is None]


def random_packed(name):
    """Every bit is random, so scales have either sign, and some are not finite."""
    entry, generator = TYPES[name], torch.Generator().manual_seed(0)
    return Packed(
        entry, torch.randint(256, (ROWS, entry.nbytes(WIDTH)), dtype=torch.uint8, generator=generator)
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", sorted({*BLOCK_TYPES} - {"Q1_0", "Q2_0", "PQ2_0", "PTQ1_0"}))
def test_dequantize_equals_the_gguf_package_bit_for_bit(name):
    packed = random_packed(name)
    assert gguf.GGMLQuantizationType[name] == packed.type.id
    expected = gguf.dequantize(packed.blocks.numpy(), gguf.GGMLQuantizationType[name])
    ours, theirs = (np.where(np.isnan(x), np.nan, x) for x in (packed.dequantize().numpy(), expected))
    np.testing.assert_array_equal(ours.view(np.uint32), theirs.view(np.uint32))


@pytest.mark.parametrize("name", ["Q2_0", "PQ2_0"])
def test_two_bit_codes_are_consecutive_and_lowest_first(name):
    block = torch.full((1, TYPES[name].block_bytes), 0b01_01_01_01, dtype=torch.uint8)
    block[0, :3] = torch.tensor([0x00, 0x38, 0b11_10_01_00])  # the scale is 0.5
    block[0, -1] = 0b00_01_01_10
    zeros = [0] * (TYPES[name].block - 8)
    assert Packed(TYPES[name], block).dequantize().tolist() == [[-0.5, 0, 0.5, 1, *zeros, 0.5, 0, 0, -0.5]]


def test_a_set_bit_is_plus_the_scale():
    block = torch.tensor([[0x00, 0x38, 0b101, *[0] * 14, 0x80]], dtype=torch.uint8)
    assert Packed(TYPES["Q1_0"], block).dequantize().tolist() == [[0.5, -0.5, 0.5, *[-0.5] * 124, 0.5]]


def test_ptq1_0_holds_base_three_fractions():
    blocks = torch.cat([random_packed("PTQ1_0").blocks[:, :26], torch.tensor([[0, 0x38]] * ROWS).byte()], 1)
    places = [
        (first + j, n) for first, run in ((0, 16), (16, 8), (24, 2)) for n in range(5) for j in range(run)
    ]
    trits = [[row[byte] * 3**n % 256 * 3 >> 8 for byte, n in places[:128]] for row in blocks.tolist()]
    assert torch.equal(Packed(TYPES["PTQ1_0"], blocks).dequantize(), (torch.tensor(trits) - 1) / 2)


def test_f8_has_subnormals_and_no_infinity():
    codes = torch.tensor([[0x01, 0x08, 0x38, 0xBC, 0x7E]], dtype=torch.uint8)
    assert Packed(TYPES["F8_E4M3"], codes).dequantize().tolist() == [[2**-9, 2**-6, 1, -1.5, 448]]


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_join_undoes_split(name):
    entry, blocks = TYPES[name], random_packed(name).blocks
    if entry.coding == Coding.TRITS:  # 256 bytes spell 243 numbers, and quantizers write one for each
        planes = entry.split(blocks)
        blocks = entry.join(planes)
        assert torch.equal(entry.split(blocks).codes, planes.codes)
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


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TYPES)
def test_numpy_and_pytorch_dequantize_alike(name):
    packed = random_packed(name)
    np.testing.assert_array_equal(
        Packed(packed.type, packed.blocks.numpy()).dequantize(), packed.dequantize()
    )
