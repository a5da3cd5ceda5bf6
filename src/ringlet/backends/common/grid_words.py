"""Repacks the planes of a grid (IQ1 to IQ3) type into words for kernels. An *octet*, eight weights, decodes
to a word of eight 4-bit codes. `nibbles[i]` is the nibble in which a device wants weight `i`."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from ringlet.quant import Planes, WeightType
from ringlet.quant.bits import pack, unpack


@cache
def grid_table(kind: WeightType, nibbles: tuple[int, ...], place: torch.device) -> Tensor:
    """Return the codebook as int32 `[indices]`, each entry's codes in the first `span` of `nibbles`."""
    assert kind.grid
    shifts = 4 * torch.tensor(nibbles[: kind.grid.span], device="cpu")
    return (torch.from_numpy(kind.grid.entries) << shifts).sum(-1).int().to(place)


def count_words(kind: WeightType) -> tuple[int, int, int]:
    """Count, for 32 weights, the words of low index bytes, the words of signs, and the high index bits."""
    assert kind.grid
    indices = 32 // kind.grid.span
    return indices // 4, int(kind.grid.has_signs), indices * (kind.bits - 8)


def pack_grid(planes: Planes, kind: WeightType, nibbles: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the bytes `[rows, width / 32, 4 * words]`, and the high index bits packed end to end.

    Bit `k` of each nibble in a word of signs belongs to octet `k` of the four.
    """
    rows = len(planes.codes)
    words = planes.codes.byte().view(rows, -1, 4 * count_words(kind)[0])
    if planes.signs is not None:
        octets = planes.signs.view(rows, -1, 4)
        bits = torch.stack([octets >> nibbles.index(nibble) & 1 for nibble in range(8)], -2)
        words = torch.cat([words, pack(bits.flatten(-2), 1)], -1)
    return words, pack((planes.codes >> 8).byte(), kind.bits - 8) if kind.bits > 8 else words[:, :0, 0]


def unpack_grid(words: Tensor, higher: Tensor, kind: WeightType, nibbles: Sequence[int]) -> dict[str, Tensor]:
    low, signs = words.tensor_split([4 * count_words(kind)[0]], -1)
    planes = {"codes": low.flatten(1)}
    if kind.bits > 8:
        planes["codes"] = planes["codes"] | unpack(higher, kind.bits - 8).short() << 8
    if signs.numel():
        bits = torch.unflatten(unpack(signs, 1), -1, (8, 4))
        planes["signs"] = pack(torch.stack([bits[..., n, :] for n in nibbles], -1).flatten(1), 1)
    return planes
