"""Reads a step's attention metadata. It is uploaded before the step, so kernels need not wait for it."""

from typing import NamedTuple

import triton
import triton.language as tl

from ringlet.backends.base import batch
from ringlet.graph.ops import state

PAGE = tl.constexpr(state.PAGE)
MAX_PREFILLS = tl.constexpr(batch.MAX_PREFILLS)
SPAN_FIELDS = tl.constexpr(batch.SPAN_FIELDS)
SHORT_PREFILL = 16  # Prefill chunks up to this long, such as draft tokens, take decode-style kernels.


class Span(NamedTuple):
    row: tl.tensor
    tokens: tl.tensor  # 0 for padding
    past: tl.tensor
    first_page: tl.tensor
    read_slot: tl.tensor
    write_slot: tl.tensor


@triton.jit
def load_span(Spans: tl.tensor, index: tl.tensor) -> Span:
    at = Spans + index * SPAN_FIELDS
    read_slot, write_slot = tl.load(at + 4).to(tl.int64), tl.load(at + 5).to(tl.int64)
    return Span(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), read_slot, write_slot)


@triton.jit
def _tiles_of_chunks(Prefills: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.load(Prefills + tl.arange(0, MAX_PREFILLS) * SPAN_FIELDS + 1), TILE)


@triton.jit
def count_tiles(Prefills: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.sum(_tiles_of_chunks(Prefills, TILE), 0)


@triton.jit
def locate_tile(Prefills: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> tuple[Span, tl.tensor]:
    """Cut each prefill chunk into tiles, and return the chunk that holds `tile` and the tile's first token
    in it. For a spare tile, that token lies past the chunk's end."""
    tiles = _tiles_of_chunks(Prefills, TILE)
    before = (tl.cumsum(tiles, 0) <= tile) & (tl.arange(0, MAX_PREFILLS) < MAX_PREFILLS - 1)
    span = load_span(Prefills, tl.sum(before.to(tl.int32), 0))
    return span, (tile - tl.sum(tl.where(before, tiles, 0), 0)) * TILE


def max_tiles(tokens: int, tile: int) -> int:
    """Return the most tiles that `locate_tile` can find, however `tokens` are divided among the chunks."""
    chunks = min(tokens, batch.MAX_PREFILLS)
    return chunks + (tokens - chunks) // tile


@triton.jit
def resolve_tokens(tokens: tl.tensor, Latest: tl.tensor) -> tl.tensor:
    return tl.where(tokens < 0, tl.load(Latest + (-1 - tokens), tokens < 0, 0), tokens)
