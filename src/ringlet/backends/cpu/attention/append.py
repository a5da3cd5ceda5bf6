"""Attention's prologue: bias, norm, RoPE and Hadamard rotation of each token, and the KV cache write."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from ringlet.backends.cpu.attention.vectors import Vectors, encode, index_of, rotate
from ringlet.backends.cpu.core.arithmetic import Rows, copy, normalize, whole_vectors
from ringlet.backends.cpu.core.context import Context
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.values import Pointer
from ringlet.graph.ops.attention import QueryScale, Rope
from ringlet.graph.ops.norm import RMSNormWeight
from ringlet.graph.ops.state import PAGE


class Source(NamedTuple):
    rows: Rows
    biased: bool = False
    bias: Any = np.empty(0, np.float32)

    @classmethod
    def of(cls, x: np.ndarray, bias: np.ndarray | None) -> Self:
        return cls(Rows.of(x)) if bias is None else cls(Rows.of(x), True, bias)


class HeadNorm(NamedTuple):
    present: bool = False
    weight: Any = np.empty(0, np.float32)
    eps: float = 0.0

    @classmethod
    def of(cls, context: Context, gain: RMSNormWeight | None) -> Self:
        return cls(True, context.constant(gain.weight), float(gain.eps)) if gain else cls()


class RopeArgs(NamedTuple):
    frequencies: Any
    pairs: int
    adjacent: bool
    magnitude: float
    has_axes: bool
    axes: Any
    coordinates: Any

    @classmethod
    def of(cls, context: Context, op: Rope) -> Self:
        coordinates = context.batch.coordinates
        axes = op.axes is not None, coordinates if op.axes is None else context.constant(op.axes), coordinates
        pairs = len(op.frequencies)
        return cls(context.constant(op.frequencies), pairs, op.adjacent, float(op.magnitude), *axes)


@jit
def _fetch(source: Source, row: int, first: int, x: Pointer, dim: int) -> None:
    copy(source.rows.start + row * source.rows.stride + first, x, dim)
    for i in range(dim if source.biased else 0):
        x[i] += source.bias[first + i]


@jit
def fill_angles(angles: Pointer, rope: RopeArgs, row: int, position: int) -> None:
    """Write the cosine and the sine of each pair side by side."""
    for i in range(rope.pairs):
        at = rope.coordinates[3 * row + rope.axes[i]] if rope.has_axes else position
        angle = np.float32(at) * rope.frequencies[i]
        angles[2 * i], angles[2 * i + 1] = math.cos(angle) * rope.magnitude, math.sin(angle) * rope.magnitude


@jit
def norm_and_rope(x: Pointer, dim: int, norm: HeadNorm, rope: RopeArgs, angles: Pointer) -> None:
    if norm.present:
        normalize(x, norm.weight, dim, norm.eps)
    step, apart = (2, 1) if rope.adjacent else (1, rope.pairs)
    for i in range(rope.pairs):
        a, b, cos, sin = x[i * step], x[i * step + apart], angles[2 * i], angles[2 * i + 1]
        x[i * step], x[i * step + apart] = a * cos - b * sin, b * cos + a * sin


@jit
def rope_token(
    row: int, angles: Pointer, x: Rows, out: Rows, dim: int, norm: HeadNorm, rope: RopeArgs,
    positions: Pointer, live: Pointer,
) -> None:  # fmt: skip
    """Apply a RoPE that was not fused into attention."""
    if row < live[0]:
        fill_angles(angles, rope, row, positions[row])
        copy(x.start + row * x.stride, out.start + row * out.stride, out.stride)
        for first in range(0, out.stride, dim):
            norm_and_rope(out.start + row * out.stride + first, dim, norm, rope, angles)


@jit
def append_token(
    row: int, x: Pointer, q: Source, k: Source, v: Source, queries: Rows, keys: Vectors, values: Vectors,
    kv_heads: int, q_norm: HeadNorm, k_norm: HeadNorm, v_norm: HeadNorm, rope: RopeArgs,
    query_scale: QueryScale, positions: Pointer, slot_mapping: Pointer,
) -> None:  # fmt: skip
    if slot_mapping[row] < 0:
        return
    dim, angles = keys.dim, x + whole_vectors(keys.dim)
    fill_angles(angles, rope, row, positions[row])
    factor = 1 + query_scale.rate * math.log1p(positions[row] // query_scale.period)
    for first in range(0, queries.stride, dim):
        _fetch(q, row, first, x, dim)
        norm_and_rope(x, dim, q_norm, rope, angles)
        for i in range(dim if factor != 1 else 0):
            x[i] *= factor
        rotate(x, keys)
        copy(x, queries.start + row * queries.stride + first, dim)
    page, offset = divmod(slot_mapping[row], PAGE)
    for head in range(kv_heads):
        _fetch(k, row, head * dim, x, dim)
        norm_and_rope(x, dim, k_norm, rope, angles)
        encode(x, keys, index_of(keys, page, head, offset))
        _fetch(v, row, head * dim, x, dim)
        if v_norm.present:
            normalize(x, v_norm.weight, dim, v_norm.eps)
        encode(x, values, index_of(values, page, head, offset))


@jit
def append_latent(
    row: int, x: Pointer, q: Source, q_latent: Source, k: Source, latent: Source, queries: Rows,
    keys: Vectors, latents: Vectors, absent: HeadNorm, norm: HeadNorm, rope: RopeArgs, positions: Pointer,
    slot_mapping: Pointer,
) -> None:  # fmt: skip
    """Apply latent attention's prologue. Each head's two queries end up side by side."""
    slot, dim = slot_mapping[row], keys.dim + latents.dim  # With one head, a slot is its vector's index.
    if slot < 0:
        return
    angles, second = x + dim, x + keys.dim
    fill_angles(angles, rope, row, positions[row])
    for head in range(queries.stride // dim):
        _fetch(q, row, head * keys.dim, x, keys.dim)
        norm_and_rope(x, keys.dim, absent, rope, angles)
        rotate(x, keys)
        _fetch(q_latent, row, head * latents.dim, second, latents.dim)
        rotate(second, latents)
        copy(x, queries.start + row * queries.stride + head * dim, dim)
    _fetch(k, row, 0, x, keys.dim)
    norm_and_rope(x, keys.dim, absent, rope, angles)
    encode(x, keys, slot)
    _fetch(latent, row, 0, x, latents.dim)
    normalize(x, norm.weight, latents.dim, norm.eps)
    encode(x, latents, slot)
