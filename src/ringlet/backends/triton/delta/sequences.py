"""The chunked delta rule over a caller's tensors, which hold any number of sequences end to end."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.batch import Span
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row
from ringlet.backends.triton.delta import chunked
from ringlet.backends.triton.delta.chunked import CHUNK, Heads, Solved, Spans, States
from ringlet.backends.triton.delta.inputs import unit_length

ROUNDED_ELEMENTS = 2048  # elements of q, and of k, that one program rounds


class Sequences(NamedTuple):
    bounds: Any  # int32: each sequence's first row, then the last one's end
    how_many: Any


@triton.jit
def load_span(sequences: Sequences, index: tl.tensor) -> Span:
    start, stop = tl.load(sequences.bounds + index), tl.load(sequences.bounds + index + 1)
    slot, past = index.to(tl.int64), tl.full([], 1, tl.int32)  # So an empty sequence passes its state on.
    return Span(start, tl.maximum(stop - start, 0), past, start, slot, slot)


@triton.jit
def locate_tile(sequences: Sequences, tile: tl.tensor, TILE: tl.constexpr) -> tuple[Span, tl.tensor]:
    """Find a tile's sequence by binary search. Sequence `s` owns the tiles from `row // TILE + s` on, which
    leaves room for its ragged last tile and needs no prefix sum."""
    low, high = tl.full([], 0, tl.int32), tl.full([], sequences.how_many, tl.int32)
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(sequences.bounds + middle) // TILE + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    span = load_span(sequences, low)
    return span, tl.maximum(tile - span.row // TILE - low, 0) * TILE


@triton.jit
def _round_heads(
    x: Strided, Out: tl.tensor, at: tl.tensor, count: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, DIM)[None, :]
    heads = load_row(x, at // HEADS, at % HEADS * DIM + columns, at < count)
    tl.store(Out + at * DIM + columns, heads if eps is None else unit_length(heads, eps), at < count)


@triton.jit(do_not_specialize=["count"])
def round_keys(
    q: Strided, k: Strided, Q: tl.tensor, K: tl.tensor, count: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Round `count` heads of q and k to fp16. Given an `eps`, scale them to unit length first."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    pdl_launch_dependents()
    pdl_wait()
    _round_heads(q, Q, at, count, eps, HEADS, DIM)
    _round_heads(k, K, at, count, eps, HEADS, DIM)


def bind(
    device: Device, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, out: Tensor, *,
    before: Tensor | None, after: Tensor | None, bounds: Tensor, scale: float, eps: float | None,
) -> list[Launch]:  # fmt: skip
    """Bind the kernels. q, k and v are `[rows, heads, dim]` with contiguous rows; the rest is contiguous."""
    (rows, key_heads, key_dim), (_, value_heads, value_dim) = q.shape, v.shape
    rounded = [x.new_empty(x.shape, dtype=torch.float16) for x in (q, k)]
    tile = ROUNDED_ELEMENTS // key_dim
    rounding = KernelLaunch(
        round_keys, (triton.cdiv(rows * key_heads, tile),), device,
        Strided.of_any(q), Strided.of_any(k), *rounded, rows * key_heads, eps, key_heads, key_dim, tile,
    )  # fmt: skip
    shape = map(tl.constexpr, (key_heads, value_heads, key_dim, value_dim, True))
    heads = Heads(Strided.of(rounded[0]), Strided.of(rounded[1]), Strided.of_any(v), g, beta, *shape)
    count = len(bounds) - 1
    spans = Spans(Sequences(bounds, count), load_span, locate_tile, count, rows // CHUNK.value + count)
    buffers = chunked.solved_buffers(rows, value_heads, key_dim, value_dim)
    solved = Solved(*(v.new_empty(size, dtype=dtype) for size, dtype in buffers))
    states = States(before, after, tl.constexpr(value_dim), tl.constexpr(1))
    units = solved.g.new_empty(solved.g.shape)
    return [rounding, *chunked.bind(device, heads, spans, solved, states, out, scale, units)]
