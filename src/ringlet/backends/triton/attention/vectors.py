"""Loads and stores head vectors, as floats or in the quantized planes of `common/kv_cache.py`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ringlet.backends.common.context import TensorList
from ringlet.backends.triton.core.intrinsics import widen_bytes
from ringlet.quant.cache_types import BLOCK, CacheType


class Vectors(NamedTuple):
    """Head vectors `[pages or batch, heads, tokens, DIM]` as a kernel's argument. Strides count vectors."""

    data: Any
    scales: Any
    fifths: Any
    page_stride: Any
    head_stride: Any
    token_stride: Any
    BITS: tl.constexpr  # 0 for floats
    ZERO: tl.constexpr
    HAS_MIN: tl.constexpr
    DIM: tl.constexpr
    PADDED_DIM: tl.constexpr


def bind_vectors(planes: TensorList, kind: CacheType | None = None) -> Vectors:
    data, scales, fifths = (*planes, None, None)[:3]
    assert data is not None
    strides = (stride // data.shape[3] for stride in data.stride()[:3])
    dim, facts = data.shape[3], (0, 0, False)
    if kind and scales is not None:
        scales = scales.view(torch.int32 if kind.has_min else torch.int16)
        dim, facts = scales.shape[3] * BLOCK, (kind.bits, kind.zero, kind.has_min)
    constants = map(tl.constexpr, (*facts, dim, max(triton.next_power_of_2(dim), 16)))
    return Vectors(data, scales, fifths, *strides, *constants)


@triton.jit
def index_of(x: Vectors, page: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    start = page.to(tl.int64) * x.page_stride + head.to(tl.int64) * x.head_stride
    return start + tl.cast(token, tl.int64) * x.token_stride


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _repeat(x: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    copies = tl.broadcast_to(x[:, :, None], [x.shape[0], x.shape[1], TIMES])
    return tl.reshape(copies, [x.shape[0], x.shape[1] * TIMES])


@triton.jit
def _widen(x: Vectors, codes: tl.tensor, sides: tl.tensor) -> tl.tensor:
    mins = sides >> 16 if x.HAS_MIN else tl.zeros_like(sides)
    return widen_bytes(codes, _as_half(sides), _as_half(mins), x.ZERO, x.HAS_MIN)


@triton.jit
def load_scales(x: Vectors, first: tl.tensor, offsets: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Load, for each word of codes, its block's scale and min, and for 5-bit types its fifth bits."""
    BLOCKS: tl.constexpr = x.DIM // 32
    WORDS: tl.constexpr = x.BITS // 2 * 2
    blocks = tl.arange(0, x.PADDED_DIM // 32)[None, :]
    at, inside = first * BLOCKS + (offsets * BLOCKS + blocks), wanted & (blocks < BLOCKS)
    sides: tl.tuple = (_repeat(tl.load(x.scales + at, inside, 0), WORDS),)
    if x.BITS == 5:
        word = tl.arange(0, x.PADDED_DIM // 32 * WORDS)[None, :]
        sides += (_repeat(tl.load(x.fifths + at, inside, 0), WORDS) >> word % 4 * 2,)
    return sides


@triton.jit
def dequantize(x: Vectors, words: tl.tensor, sides: tl.tuple) -> tl.tensor:
    """Turn words `[n, m]` into fp16. The new axes, flattened, are a word's columns in order."""
    if x.BITS == 8:
        return tl.permute(_widen(x, words, sides[0]), [0, 1, 3, 2])
    else:
        low, high = words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F
        if x.BITS == 5:
            low, high = low | sides[1] << 4 & 0x10101010, high | sides[1] << 3 & 0x10101010
        return tl.permute(tl.join(_widen(x, low, sides[0]), _widen(x, high, sides[0])), [0, 1, 4, 3, 2])


@triton.jit
def load_vectors(x: Vectors, first: tl.tensor, offsets: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Load the vectors at `first + offsets` (`[n, 1]`), or zeros where not `wanted`. Codes become fp16."""
    if x.BITS == 0:
        dims = tl.arange(0, x.PADDED_DIM)[None, :]
        return tl.load(x.data + first * x.DIM + (offsets * x.DIM + dims), wanted & (dims < x.DIM), 0.0)
    else:
        WORDS: tl.constexpr = x.DIM // 32 * (x.BITS // 2 * 2)
        sides = load_scales(x, first, offsets, wanted)
        word = tl.arange(0, sides[0].shape[1])[None, :]
        words = tl.load(x.data + first * WORDS + (offsets * WORDS + word), wanted & (word < WORDS), 0)
        return tl.reshape(dequantize(x, words, sides), [offsets.shape[0], x.PADDED_DIM])


@triton.jit
def store_floats(x: Vectors, index: tl.tensor, vectors: tl.tensor, wanted: tl.tensor) -> None:
    dims = tl.arange(0, x.PADDED_DIM)[None, :]
    tl.store(x.data + index * x.DIM + dims, vectors, wanted & (dims < x.DIM))


@triton.jit
def _half_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def store_vector(x: Vectors, index: tl.tensor, vector: tl.tensor, wanted: tl.tensor) -> None:
    """Round one vector, `[1, PADDED_DIM]`, to the cache's type, and store it."""
    if x.BITS == 0:
        store_floats(x, index, vector, wanted)
    else:
        BLOCKS: tl.constexpr = x.PADDED_DIM // 32
        WORDS: tl.constexpr = x.BITS // 2 * 2
        TOP: tl.constexpr = 255 if x.BITS == 8 else 31 if x.BITS == 5 else 15
        blocks = tl.reshape(vector, [BLOCKS, 32])
        least, most = tl.min(blocks, 1, keep_dims=True), tl.max(blocks, 1, keep_dims=True)
        if x.HAS_MIN:
            scales, blocks = (most - least) / TOP, blocks - least
        elif x.BITS == 8:
            scales = tl.maximum(most, -least) / 127
        else:
            scales = tl.where(most > -least, most, least) / -x.ZERO
        steps = tl.where(scales == 0, 0.0, blocks / scales)
        codes = tl.minimum((steps + (x.ZERO + 0.5)).to(tl.int32), TOP)

        i, block = tl.arange(0, 32)[None, :], tl.arange(0, BLOCKS)[:, None]
        at, inside = index * (x.DIM // 32) + block, wanted & (block < x.DIM // 32)
        placed = codes << i % 4 * 8 if x.BITS == 8 else (codes & 15) << i % 4 * 8 + i // 4 % 2 * 4
        words = tl.sum(tl.reshape(placed, [BLOCKS, WORDS, 32 // WORDS]), 2)
        tl.store(x.data + at * WORDS + tl.arange(0, WORDS)[None, :], words, inside)
        tl.store(x.scales + at, _half_bits(scales) | _half_bits(least) << 16, inside)
        if x.BITS == 5:
            tl.store(x.fifths + at, tl.sum(codes >> 4 << i % 4 * 8 + i // 4, 1, keep_dims=True), inside)
