"""A step's attention metadata: its tokens, positions and sequences, in one table on the device.

Kernels read lengths from this table, so lengths are never compile keys.
"""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.base.buffers import BufferOps
from ringlet.graph.ops.state import PAGE

MAX_PREFILLS = 16  # prefill chunks in one step
SPAN_FIELDS = 8  # int32s in a sequence's entry; the kernels' `Span` names them


def pending_token(slot: int) -> int:
    """Return the negative id that stands for the token last sampled into `slot`, still on the device."""
    return -1 - slot


def aligned(count: int) -> int:
    """Round a count of int32 up to whole 16 bytes, because a pointer's alignment is a compile key."""
    return -(-count // 4) * 4


class ScheduledSeq(NamedTuple):
    """One sequence's part of a step: a token to decode, or a chunk of a chunked prefill."""

    tokens: Sequence[int]
    num_computed_tokens: int  # If this is 0, the recurrent state starts from zero.
    pages: Sequence[int]
    read_slot: int  # The recurrent state is read from this slot, and written to `write_slot`.
    write_slot: int
    swa_pages: Sequence[int] = ()  # the sequence's pages in the sliding-window (SWA) pool
    second_segment: int = 0  # the position at which a pair's second text starts; 0 for a single text
    lora_scales: Sequence[float] = ()  # one for each adapter; with none, each adapter has its own
    # M-RoPE's time, row and column, `[tokens, 3]`. By default all three are the token's position.
    coordinates: np.ndarray | None = None
    # The start and stop of the keys that each token sees, `[tokens, 2]`. By default they are the causal ones.
    key_ranges: np.ndarray | None = None
    # Runs of a vision encoder's embeddings, each with the index in `tokens` at which it starts.
    pictures: Sequence[tuple[int, np.ndarray]] = ()


class Bucket(NamedTuple):
    """The padded shape of a step: a row for each decoding sequence, then the prefill chunks end to end."""

    decodes: int
    prefill: int

    @property
    def rows(self) -> int:
        return self.decodes + self.prefill


class Batch:
    """A step's metadata on the device. Its buffers are int32 views of one table, which one upload fills."""

    def __init__(
        self, bucket: Bucket, backend: BufferOps, *, max_pages: int, latest: Any, swa_pages: int = 0
    ) -> None:
        """With `swa_pages`, sliding-window layers read `self.sliding`, a batch over the SWA pool."""
        self.sliding = Batch(bucket, backend, max_pages=max_pages, latest=latest) if swa_pages else None
        self.bucket, self.backend, self._swa_pages = bucket, backend, swa_pages
        self.latest = latest  # the token last sampled into each slot
        self.live_rows, self.max_pages = bucket.rows, max_pages
        self.seqs: list[tuple[slice, ScheduledSeq]] = []  # each sequence, with its rows
        prefills = MAX_PREFILLS if bucket.prefill else 0
        by_row = (aligned(bucket.rows) * width for width in (1, 1, 1, 1, 1, 3, 2))
        sizes = [4, *by_row, bucket.decodes * SPAN_FIELDS, prefills * SPAN_FIELDS]
        self._bounds = list(accumulate(sizes))
        empty = np.zeros(self._bounds[-1] + (bucket.decodes + prefills) * max_pages, np.int32)
        empty[0] = bucket.rows
        table: Any = backend.constant(empty)
        views: list[Any] = [table[start:stop] for start, stop in pairwise([0, *self._bounds, len(empty)])]
        self.live = views[0]  # Rows from `live[0]` on are padding.
        # A row's slot is page * PAGE + its offset in the KV cache, or -1 for padding.
        self.tokens, self.positions, self.slot_mapping, self.segments, self.in_picture = views[1:6]
        self.coordinates, self.key_ranges = views[6:8]  # three and two entries for each row
        self.decodes, self.prefills, self.page_table = views[8:]
        self.spans = table[self._bounds[7] : self._bounds[9]]  # the decodes, then the prefills
        self._table = table

    def load(
        self, decodes: Sequence[ScheduledSeq], prefills: Sequence[ScheduledSeq], starts: Sequence[int] = ()
    ) -> None:
        """Upload a step. `starts` gives each sequence's first row, if they are not to lie end to end."""
        listed = list(chain.from_iterable(seq.pages for seq in chain(decodes, prefills)))
        table = np.zeros(self._bounds[-1] + len(listed), np.int32)
        *by_row, decode_spans, prefill_spans, pages = np.split(table, self._bounds)
        live, tokens, positions, slot_mapping, segments, in_picture, coordinates, key_ranges = by_row
        pages[:], slot_mapping[:] = listed, -1
        self.seqs, first_page = [], 0
        for seqs, spans, row in (decodes, decode_spans, 0), (prefills, prefill_spans, self.bucket.decodes):
            for i, seq in enumerate(seqs):
                row = starts[len(self.seqs)] if starts else row
                count, past = len(seq.tokens), seq.num_computed_tokens
                span = row, count, past, first_page, seq.read_slot, seq.write_slot
                spans[i * SPAN_FIELDS :][: len(span)] = span
                rows, at = slice(row, row + count), np.arange(past, past + count)
                tokens[rows], positions[rows] = seq.tokens, at
                slot_mapping[rows] = pages[first_page + at // PAGE] * PAGE + at % PAGE
                if seq.second_segment:
                    segments[rows] = at >= seq.second_segment
                self.seqs.append((rows, seq))
                row, first_page = rows.stop, first_page + len(seq.pages)
        live[0] = self.live_rows = self.seqs[-1][0].stop
        self._place_pictures(positions, in_picture, coordinates.reshape(-1, 3), key_ranges.reshape(-1, 2))
        self.backend.upload(table, self._table[: len(table)])
        if self.sliding:
            self.sliding.load([*map(self._in_swa_pool, decodes)], [*map(self._in_swa_pool, prefills)])

    def token_count(self, index: int) -> Any:
        """Return the one int32 on the device from which kernels read how many tokens a sequence has."""
        return self.spans[index * SPAN_FIELDS + 1 :][:1]

    def _place_pictures(
        self, positions: np.ndarray, in_picture: np.ndarray, coordinates: np.ndarray, key_ranges: np.ndarray
    ) -> None:
        coordinates[:], key_ranges[:, 1] = positions[:, None], positions + 1
        for rows, seq in self.seqs:
            for start, embeddings in seq.pictures:
                in_picture[rows][start : start + len(embeddings)] = 1
            if seq.coordinates is not None:
                coordinates[rows] = seq.coordinates[: len(seq.tokens)]
            if seq.key_ranges is not None:
                key_ranges[rows] = seq.key_ranges[: len(seq.tokens)]

    def _in_swa_pool(self, seq: ScheduledSeq) -> ScheduledSeq:
        """Map a sequence to the SWA pool. A lone one may name no SWA pages, and use the pool as a ring."""
        return seq._replace(pages=seq.swa_pages or [page % self._swa_pages for page in seq.pages])
