"""What a step's rows are: their tokens, positions and sequences, in one table on the device."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from ringlet.device import Device

PAGE = 64  # tokens in a page of keys or values
MAX_PREFILLS = 16  # prefill chunks in one step
SHORT_PREFILL = 16  # tokens, up to which a GPU treats chunks much as it does decodes
SPAN_FIELDS = 8  # integers in a sequence's entry; `batch_gpu.Span` names them


def count_pages(tokens: int) -> int:
    return -(-tokens // PAGE)


def latest_of(slot: int) -> int:
    """Stands for the token last drawn for a slot, which the host may not have read yet."""
    return -1 - slot


def resolve_tokens(tokens: torch.Tensor, latest: torch.Tensor) -> torch.Tensor:
    return torch.where(tokens < 0, latest[(-1 - tokens).clamp(min=0)], tokens)


def aligned(count: int) -> int:
    """Whole 16 bytes of int32: a pointer's alignment is a compile key."""
    return -(-count // 4) * 4


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    tokens: Sequence[int]
    past: int  # tokens before these; with none, the recurrent state starts from zero
    pages: Sequence[int]
    read_slot: int
    write_slot: int
    twins: Sequence[int] = ()  # of `pages`, for layers with a window; those behind it are never read


class Bucket(NamedTuple):
    """A step's room: a row for each decoding sequence, then the prefill chunks end to end."""

    decodes: int
    prefill: int

    @property
    def rows(self) -> int:
        return self.decodes + self.prefill


class Batch:
    def __init__(
        self, bucket: Bucket, device: Device, *, max_pages: int, latest: torch.Tensor, twins: int = 0
    ) -> None:
        """With a pool of `twins`, layers that have a window read `sliding`: the same rows on those pages."""
        self.sliding = Batch(bucket, device, max_pages=max_pages, latest=latest) if twins else None
        self._twins = twins
        self.bucket, self.latest, self._device = bucket, latest, device
        self.live_rows = bucket.rows
        self.chunks: list[tuple[slice, Chunk]] = []
        prefills = MAX_PREFILLS if bucket.prefill else 0
        sizes = [4, *[aligned(bucket.rows)] * 3, bucket.decodes * SPAN_FIELDS, prefills * SPAN_FIELDS]
        self._bounds = np.cumsum(sizes).tolist()
        size = self._bounds[-1] + (bucket.decodes + prefills) * max_pages
        self._table = torch.zeros(size, dtype=torch.int32, device=device.place)
        (
            self.live,  # rows from this one on hold nothing
            self.tokens,
            self.positions,
            self.cells,  # page * PAGE + offset of each row's key and value; -1 for padding
            self.decodes,
            self.prefills,
            self.pages,
        ) = self._table.tensor_split(self._bounds)
        self.spans = self._table[self._bounds[3] : self._bounds[5]]  # of both kinds
        self.live.fill_(bucket.rows)

    def load(self, decodes: Sequence[Chunk], prefills: Sequence[Chunk], starts: Sequence[int] = ()) -> None:
        """`starts` gives the chunks their first rows, where they are not to lie end to end."""
        listed = list(chain.from_iterable(chunk.pages for chunk in chain(decodes, prefills)))
        table = np.zeros(self._bounds[-1] + len(listed), np.int32)
        live, tokens, positions, cells, decode_spans, prefill_spans, pages = np.split(table, self._bounds)
        pages[:], cells[:] = listed, -1
        self.chunks, first_page = [], 0
        for chunks, spans, row in (decodes, decode_spans, 0), (prefills, prefill_spans, self.bucket.decodes):
            for i, chunk in enumerate(chunks):
                row, count = starts[len(self.chunks)] if starts else row, len(chunk.tokens)
                span = row, count, chunk.past, first_page, chunk.read_slot, chunk.write_slot
                spans[i * SPAN_FIELDS :][: len(span)] = span
                rows, at = slice(row, row + count), np.arange(chunk.past, chunk.past + count)
                tokens[rows], positions[rows] = chunk.tokens, at
                cells[rows] = pages[first_page + at // PAGE] * PAGE + at % PAGE
                self.chunks.append((rows, chunk))
                row, first_page = rows.stop, first_page + len(chunk.pages)
        live[0] = self.live_rows = self.chunks[-1][0].stop
        self._device.upload(torch.from_numpy(table), self._table[: len(table)])
        if self.sliding:
            self.sliding.load([*map(self._on_twins, decodes)], [*map(self._on_twins, prefills)])

    def _on_twins(self, chunk: Chunk) -> Chunk:
        """A lone sequence on consecutive pages need name none: it goes round the pool."""
        return chunk._replace(pages=chunk.twins or [page % self._twins for page in chunk.pages])
