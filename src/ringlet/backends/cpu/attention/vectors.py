"""Converts K and V between fp32 and the planes of `common/kv_cache.py`. The type is not a compile key."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from ringlet.backends.common.kv_pools import KVPool
from ringlet.backends.cpu.core.arithmetic import copy, fill, hadamard, whole_vectors
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import inline, jit
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import lanes, load, load_some, store, view, where
from ringlet.quant import DType
from ringlet.quant.cache_types import BLOCK

F32, F16, BF16 = -1, -2, -3  # the values of `Vectors.bits` for the float types
FLOAT_BITS = {DType.F32: F32, DType.F16: F16, DType.BF16: BF16}


class Vectors(NamedTuple):
    """Keys or values, `[pages or batch, heads, keys]`, as a kernel's argument. Strides count vectors."""

    codes: Any
    sides: Any
    fifths: Any
    strides: tuple[int, int, int]
    dim: int
    bits: int
    has_min: bool
    zero: int
    block: int

    @classmethod
    def of(cls, pool: KVPool, dim: int) -> Self:
        kind, first = pool.kind, pool.planes[0]
        codes, sides, fifths = (plane[..., :1].view(np.uint8) for plane in (*pool.planes, first, first)[:3])
        outer, head, key = (stride // (first.shape[3] * first.itemsize) for stride in first.strides[:3])
        bits = FLOAT_BITS[kind.dtype] if kind.dtype else kind.bits
        return cls(codes, sides, fifths, (outer, head, key), dim, bits, kind.has_min, kind.zero, pool.block)


@inline
def index_of(cache: Vectors, outer: int, head: int, key: int) -> int:
    return outer * cache.strides[0] + head * cache.strides[1] + key * cache.strides[2]


@inline
def _widen(source: Pointer, out: Pointer, dim: int) -> None:
    for i in range(0, dim, LANES):
        store(out + i, load_some(source + i, dim - i))


@inline
def _decode_half_block(cache: Vectors, block: int, half: int, out: Pointer) -> None:
    if cache.bits == 8:
        codes = load(cache.codes + block * BLOCK + half * LANES)
    else:
        words, lane = view(cache.codes, "int32") + block * 4 + half * 2, lanes()
        codes = where(lane < 8, words[0], words[1]) >> (lane & 3) * 8 + (lane & 4) & 15
        if cache.bits == 5:
            codes |= (view(cache.fifths, "int32")[block] >> (lane & 3) * 8 + (lane >> 2) + half * 4 & 1) << 4
    sides = view(cache.sides, "float16") + block * (1 + cache.has_min)
    values = (codes - cache.zero) * sides[0]
    store(out, values + sides[1] if cache.has_min else values)


@inline
def decode_one(cache: Vectors, index: int, row: Pointer) -> None:
    dim = cache.dim
    if cache.bits == F16:
        _widen(view(cache.codes, "float16") + index * dim, row, dim)
    elif cache.bits == BF16:
        _widen(view(cache.codes, "bfloat16") + index * dim, row, dim)
    elif cache.bits == F32:
        _widen(view(cache.codes, "float32") + index * dim, row, dim)
    else:
        for i in range(dim // LANES):
            _decode_half_block(cache, index * (dim // BLOCK) + i // 2, i % 2, row + i * LANES)


@jit
def decode(cache: Vectors, first: int, count: int, out: Pointer) -> None:
    """Widen `count` cached vectors into `out`, fp32 `[LANES, padded dim]`, and zero the rest of it."""
    width = whole_vectors(cache.dim)
    for key in range(count):
        decode_one(cache, first + key * cache.strides[2], out + key * width)
    fill(out + count * width, (LANES - count) * width, 0.0)


@inline
def _encode_block(x: Pointer, cache: Vectors, block: int) -> None:
    least, most, top = x[0], x[0], (1 << cache.bits) - 1
    for i in range(BLOCK):
        least, most = min(least, x[i]), max(most, x[i])
    sides = view(cache.sides, "float16") + block * (1 + cache.has_min)
    if cache.has_min:
        scale, sides[1] = np.float32((most - least) / top), least
    elif cache.bits == 8:
        scale, least = np.float32(max(most, -least) / 127), np.float32(0)
    else:
        scale, least = np.float32((most if most > -least else least) / -cache.zero), np.float32(0)
    sides[0], fifths = scale, 0
    for i in range(BLOCK):
        code = cache.zero
        if scale:
            code = int(min(max((x[i] - least) / scale + np.float32(cache.zero + 0.5), 0), top))
        if cache.bits == 8:
            cache.codes[block * BLOCK + i] = code
        else:
            byte = cache.codes + block * 16 + i // 8 * 4 + i % 4
            byte[0] = byte[0] | (code & 15) << 4 if i & 4 else code & 15
            fifths |= code >> 4 << i % 4 * 8 + i // 4
    if cache.bits == 5:
        view(cache.fifths, "int32")[block] = fifths


@jit
def encode(x: Pointer, cache: Vectors, index: int) -> None:
    """Store the fp32 vector `x` in the cache, in the cache's type. This may overwrite `x`."""
    dim = cache.dim
    if cache.bits == F16:
        copy(x, view(cache.codes, "float16") + index * dim, dim)
    elif cache.bits == BF16:
        copy(x, view(cache.codes, "bfloat16") + index * dim, dim)
    elif cache.bits == F32:
        copy(x, view(cache.codes, "float32") + index * dim, dim)
    else:
        rotate(x, cache)
        for block in range(dim // BLOCK):
            _encode_block(x + block * BLOCK, cache, index * (dim // BLOCK) + block)


@jit
def rotate(x: Pointer, cache: Vectors) -> None:
    """Apply the cache's Hadamard rotation to `x` in place. The rotation is its own inverse."""
    if cache.block > 1:
        hadamard(x, cache.dim, cache.block, np.float32(1 / math.sqrt(cache.block)))
