"""Repacks the planes of a grid (IQ1 to IQ3) type into words for kernels. An *octet*, eight weights, decodes
to a word of eight 4-bit codes. `nibbles[i]` is the nibble in which a device wants weight `i`."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ringlet.quant import Planes, WeightType
from ringlet.quant.arrays import Array, astype, flatten, namespace, to_torch, unflatten
from ringlet.quant.bits import pack, unpack


@cache
def grid_entries(kind: WeightType, nibbles: tuple[int, ...]) -> np.ndarray:
    """Return the codebook as int32 `[indices]`, each entry's codes in the first `span` of `nibbles`."""
    assert kind.grid
    words: np.ndarray = (kind.grid.entries << 4 * np.array(nibbles[: kind.grid.span])).sum(-1)
    return words.astype(np.int32)


@cache
def grid_table(kind: WeightType, nibbles: tuple[int, ...], place: object) -> Array:
    """Return `grid_entries` on a device of PyTorch."""
    return to_torch(grid_entries(kind, nibbles), place)


def count_words(kind: WeightType) -> tuple[int, int, int]:
    """Count, for 32 weights, the words of low index bytes, the words of signs, and the high index bits."""
    assert kind.grid
    indices = 32 // kind.grid.span
    return indices // 4, int(kind.grid.has_signs), indices * (kind.bits - 8)


def pack_grid(planes: Planes, kind: WeightType, nibbles: Sequence[int]) -> tuple[Array, Array]:
    """Return the bytes `[rows, width / 32, 4 * words]`, and the high index bits packed end to end.

    Bit `k` of each nibble in a word of signs belongs to octet `k` of the four.
    """
    xp, codes = namespace(planes.codes), planes.codes
    words = unflatten(astype(codes, "uint8"), -1, 4 * count_words(kind)[0])
    if planes.signs is not None:
        octets = unflatten(planes.signs, -1, 4)
        bits = xp.stack([octets >> nibbles.index(nibble) & 1 for nibble in range(8)], -2)
        words = xp.concatenate([words, pack(flatten(bits), 1)], -1)
    return words, pack(astype(codes >> 8, "uint8"), kind.bits - 8) if kind.bits > 8 else words[:, :0, 0]


def unpack_grid(words: Array, higher: Array, kind: WeightType, nibbles: Sequence[int]) -> dict[str, Array]:
    low = 4 * count_words(kind)[0]
    planes = {"codes": flatten(words[..., :low])}
    if kind.bits > 8:
        planes["codes"] = planes["codes"] | astype(unpack(higher, kind.bits - 8), "int16") << 8
    if words.shape[-1] > low:
        bits = unflatten(unpack(words[..., low:], 1), 8, 4)
        planes["signs"] = pack(flatten(namespace(bits).stack([bits[..., n, :] for n in nibbles], -1), 3), 1)
    return planes
