"""Bias, norm and RoPE of a token's queries and keys, and its keys and values into the cache."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ringlet.ops.batch import PAGE
from ringlet.ops.cpu.arithmetic import Rows, copy, normalize, whole_vectors
from ringlet.ops.cpu.kernel import jit
from ringlet.ops.cpu.values import Pointer
from ringlet.ops.flash_attention.cpu_cache import Vectors, encode, index_of, rotate
from ringlet.ops.norm import Gain


class Source(NamedTuple):
    rows: Rows
    biased: bool = False
    bias: Any = torch.empty(0, dtype=torch.float32)

    @classmethod
    def of(cls, x: Tensor, bias: Tensor | None) -> Self:
        return cls(Rows.of(x)) if bias is None else cls(Rows.of(x), True, bias)


class HeadNorm(NamedTuple):
    present: bool = False
    weight: Any = torch.empty(0, dtype=torch.float32)
    eps: float = 0.0

    @classmethod
    def of(cls, gain: Gain | None) -> Self:
        return cls(True, gain.weight, float(gain.eps)) if gain else cls()


class Turning(NamedTuple):
    frequencies: Any
    pairs: int
    adjacent: bool
    magnitude: float


@jit
def _fetch(source: Source, row: int, first: int, x: Pointer, dim: int) -> None:
    copy(source.rows.start + row * source.rows.stride + first, x, dim)
    for i in range(dim if source.biased else 0):
        x[i] += source.bias[first + i]


@jit
def _turn(x: Pointer, dim: int, norm: HeadNorm, rope: Turning, angles: Pointer) -> None:
    if norm.present:
        normalize(x, norm.weight, dim, norm.eps)
    step, apart = (2, 1) if rope.adjacent else (1, rope.pairs)
    for i in range(rope.pairs):
        a, b, cos, sin = x[i * step], x[i * step + apart], angles[2 * i], angles[2 * i + 1]
        x[i * step], x[i * step + apart] = a * cos - b * sin, b * cos + a * sin


@jit
def append_token(
    row: int, x: Pointer, q: Source, k: Source, v: Source, queries: Rows, keys: Vectors, values: Vectors,
    kv_heads: int, q_norm: HeadNorm, k_norm: HeadNorm, rope: Turning, positions: Pointer, cells: Pointer,
) -> None:  # fmt: skip
    if cells[row] < 0:
        return
    dim, angles = keys.dim, x + whole_vectors(keys.dim)
    for i in range(rope.pairs):
        angle = np.float32(positions[row]) * rope.frequencies[i]
        angles[2 * i], angles[2 * i + 1] = math.cos(angle) * rope.magnitude, math.sin(angle) * rope.magnitude
    for first in range(0, queries.stride, dim):
        _fetch(q, row, first, x, dim)
        _turn(x, dim, q_norm, rope, angles)
        rotate(x, keys)
        copy(x, queries.start + row * queries.stride + first, dim)
    page, offset = divmod(cells[row], PAGE)
    for head in range(kv_heads):
        _fetch(k, row, head * dim, x, dim)
        _turn(x, dim, k_norm, rope, angles)
        encode(x, keys, index_of(keys, page, head, offset))
        _fetch(v, row, head * dim, x, dim)
        encode(x, values, index_of(values, page, head, offset))
