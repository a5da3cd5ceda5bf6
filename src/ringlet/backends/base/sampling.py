"""A step's sampling parameters, in one table on the device."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.base.buffers import BufferOps

SAMPLING_FIELDS = 12  # four int32 and seven fp32, in the order of `SamplingTable.load`, and one spare


class SamplingMetadata(NamedTuple):
    """How to sample one token."""

    slot: int  # the entry of `Batch.latest` that receives the token
    history: Sequence[int] = ()  # the tokens to penalize
    uniform: float = 0.0  # A number in [0, 1) picks among the candidates, in the order of their ids.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class SamplingTable:
    """An entry for each row, then the rows' histories. `allowed` is an int8 token mask, where 0 bans."""

    def __init__(self, backend: BufferOps, rows: int, allowed: Any, *, max_history: int) -> None:
        self._backend, self._rows, self.allowed = backend, rows, allowed
        self.table: Any = backend.constant(np.zeros(rows * SAMPLING_FIELDS + max_history, np.int32))
        self.loaded: Sequence[SamplingMetadata] = ()

    def load(self, samples: Sequence[SamplingMetadata]) -> None:
        self.loaded, start = samples, self._rows * SAMPLING_FIELDS
        history = list(chain.from_iterable(sample.history for sample in samples))
        table = np.zeros(start + len(history), np.int32)
        table[start:], entries = history, table[:start].reshape(-1, SAMPLING_FIELDS)
        entries[:, 0] = -1  # A padding row has no slot.
        for entry, s in zip(entries, samples, strict=False):
            entry[:4] = s.slot, start, len(s.history), min(s.top_k, len(self.allowed))
            cuts = s.uniform, s.temperature, s.top_p, s.min_p
            entry.view(np.float32)[4:11] = *cuts, s.repeat_penalty, s.presence_penalty, s.frequency_penalty
            start += len(s.history)
        self._backend.upload(table, self.table[: len(table)])
