"""Norm and RoPE of a token's queries and keys, and its keys and values into the cache."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ringlet.ops.batch import PAGE
from ringlet.ops.cpu.arithmetic import Rows, copy, normalize, whole_vectors
from ringlet.ops.cpu.kernel import jit
from ringlet.ops.cpu.values import Pointer
from ringlet.ops.flash_attention.cpu_cache import Vectors, encode, index_of, rotate
from ringlet.ops.norm import Gain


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


@jit
def _turn(source: Pointer, x: Pointer, dim: int, norm: HeadNorm, rope: Turning, angles: Pointer) -> None:
    copy(source, x, dim)
    if norm.present:
        normalize(x, norm.weight, dim, norm.eps)
    step, apart = (2, 1) if rope.adjacent else (1, rope.pairs)
    for i in range(rope.pairs):
        a, b, cos, sin = x[i * step], x[i * step + apart], angles[2 * i], angles[2 * i + 1]
        x[i * step], x[i * step + apart] = a * cos - b * sin, b * cos + a * sin


@jit
def append_token(
    row: int, x: Pointer, q: Rows, k: Rows, v: Rows, queries: Rows, keys: Vectors, values: Vectors,
    kv_heads: int, q_norm: HeadNorm, k_norm: HeadNorm, rope: Turning, positions: Pointer, cells: Pointer,
) -> None:  # fmt: skip
    if cells[row] < 0:
        return
    dim, angles = keys.dim, x + whole_vectors(keys.dim)
    for i in range(rope.pairs):
        angle = np.float32(positions[row]) * rope.frequencies[i]
        angles[2 * i], angles[2 * i + 1] = math.cos(angle), math.sin(angle)
    for first in range(0, queries.stride, dim):
        _turn(q.start + row * q.stride + first, x, dim, q_norm, rope, angles)
        rotate(x, keys)
        copy(x, queries.start + row * queries.stride + first, dim)
    page, offset = divmod(cells[row], PAGE)
    for head in range(kv_heads):
        _turn(k.start + row * k.stride + head * dim, x, dim, k_norm, rope, angles)
        encode(x, keys, index_of(keys, page, head, offset))
        copy(v.start + row * v.stride + head * dim, x, dim)
        encode(x, values, index_of(values, page, head, offset))
