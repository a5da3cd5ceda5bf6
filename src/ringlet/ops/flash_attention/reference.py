"""Tensors are `[tokens, heads, dim]`, and a pool is `[pages, heads, PAGE, dim]`."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ringlet.ops.batch import PAGE, Chunk


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # of the n pairs that turn
    adjacent: bool  # pair i is (2i, 2i + 1), or else (i, i + n)

    def apply(self, x: Tensor, first_position: int) -> Tensor:
        n = len(self.frequencies)
        positions = torch.arange(first_position, first_position + len(x))
        angles = (positions[:, None, None] * self.frequencies).to(x)
        a, b = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if self.adjacent else (slice(n), slice(n, 2 * n))
        out = x.clone()
        out[..., a] = x[..., a] * angles.cos() - x[..., b] * angles.sin()
        out[..., b] = x[..., b] * angles.cos() + x[..., a] * angles.sin()
        return out


def append(pool: Tensor, chunk: Chunk, new: Tensor) -> Tensor:
    """Stores a chunk's keys or values, and returns those of its whole sequence."""
    at = torch.arange(chunk.past + len(new))
    pages, offsets = torch.tensor(chunk.pages)[at // PAGE], at % PAGE
    pool[pages[chunk.past :], :, offsets[chunk.past :]] = new.to(pool.dtype)
    return pool[pages, :, offsets].to(new.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The last query sees the last key."""
    visible = q.new_ones((len(q), len(k)), dtype=torch.bool).tril(len(k) - len(q))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1)
