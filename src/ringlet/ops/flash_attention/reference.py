"""Vectors are `[tokens, heads, dim]` unless said otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ringlet.ops.batch import PAGE, Chunk
from ringlet.ops.flash_attention.cache_types import CacheType
from ringlet.ops.flash_attention.scoring import Scoring
from ringlet.weights.rotation import hadamard

SLICE_SCORES = 1 << 22  # held at a time


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # of the n pairs that turn
    adjacent: bool  # pair i is (2i, 2i + 1), or else (i, i + n)
    magnitude: float = 1.0  # of the cosines and sines

    def apply(self, x: Tensor, first_position: int) -> Tensor:
        n = len(self.frequencies)
        positions = torch.arange(first_position, first_position + len(x))
        angles = (positions[:, None, None] * self.frequencies).to(x)
        a, b = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if self.adjacent else (slice(n), slice(n, 2 * n))
        out, cos, sin = x.clone(), angles.cos() * self.magnitude, angles.sin() * self.magnitude
        out[..., a] = x[..., a] * cos - x[..., b] * sin
        out[..., b] = x[..., b] * cos + x[..., a] * sin
        return out


class Pool(NamedTuple):
    """A layer's keys, or its values."""

    kind: CacheType
    planes: Sequence[Tensor]  # [pages, heads, PAGE, width]
    block: int = 1  # of the Hadamard transform that spreads outliers before rounding

    def append(self, chunk: Chunk, new: Tensor) -> Tensor:
        """Stores a chunk's vectors, and returns those of its whole sequence, still rotated."""
        at = torch.arange(chunk.past + len(new))
        pages, offsets = torch.tensor(chunk.pages)[at // PAGE], at % PAGE
        for plane, encoded in zip(self.planes, self.kind.encode(hadamard(new, self.block)), strict=True):
            plane[pages[chunk.past :], :, offsets[chunk.past :]] = encoded
        return self.kind.decode([plane[pages, :, offsets] for plane in self.planes]).to(new.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, *, scoring: Scoring) -> Tensor:
    """Over `[batch, heads, tokens, dim]`, a slice of the queries at a time."""
    (batch, heads, queries, dim), (kv_heads, keys) = q.shape, k.shape[1:3]
    out, step = q.new_empty(q.shape), max(SLICE_SCORES // (batch * heads * keys), 1)
    for first in range(0, queries, step):
        some = slice(first, first + step)
        products = (q[:, :, some].reshape(batch, kv_heads, -1, dim) @ k.mT).view(batch, heads, -1, keys)
        weights = scoring.weigh(products, some, keys - queries)
        out[:, :, some] = (weights.reshape(batch, kv_heads, -1, keys) @ v).view(batch, heads, -1, dim)
    return out
