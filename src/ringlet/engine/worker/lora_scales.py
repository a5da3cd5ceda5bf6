"""The buffers that give each row of a step its request's scales of the LoRA adapters."""

from collections.abc import Iterable, Sequence

import numpy as np

from ringlet.backends.base import Backend, Buffer, ScheduledSeq
from ringlet.graph.ir import Graph, Value
from ringlet.graph.memory import Place
from ringlet.graph.ops.lora import LoraScale
from ringlet.quant import DType


class LoraScales:
    """All of a stage's programs share these buffers, so `load` must be called before each of them runs."""

    def __init__(self, backend: Backend, defaults: Sequence[float], max_rows: int) -> None:
        self._backend, self._defaults = backend, defaults
        self._scales = np.tile(np.array(defaults, np.float32), (max_rows, 1))  # [rows, adapters]
        self._buffers: dict[tuple[int, int], Buffer] = {}  # flat `[rows, rank]`, by adapter and rank

    def bind(self, graph: Graph, rows: int) -> dict[Value, Buffer]:
        """Return a buffer for the output of each of the graph's `LoraScale` nodes."""
        bound = {}
        for value, node in graph.producer.items():
            if isinstance(node.op, LoraScale):
                if (key := (node.op.adapter, value.width)) not in self._buffers:
                    self._buffers[key] = self._backend.alloc((len(self._scales) * value.width,), DType.F32)
                    self._upload(*key, len(self._scales))
                bound[value] = self._backend.view(
                    self._buffers[key], Place(0, rows, value.width, value.width)
                )
        return bound

    def load(self, rows: Sequence[Sequence[float]]) -> None:
        """Set the scales of the first rows. A row with none gets the defaults. Only changes are uploaded."""
        if self._buffers:
            scales = np.array([row or self._defaults for row in rows], np.float32)
            changed = (scales != self._scales[: len(rows)]).any(0)
            self._scales[: len(rows)] = scales
            for adapter, rank in self._buffers:
                if changed[adapter]:
                    self._upload(adapter, rank, len(rows))

    def load_step(self, seqs: Sequence[tuple[slice, ScheduledSeq]], rows: Iterable[int]) -> None:
        """Give the first rows the scales of these `rows` of a step."""
        if self._buffers:
            by_row = {row: seq.lora_scales for span, seq in seqs for row in range(span.start, span.stop)}
            self.load([by_row.get(row, ()) for row in rows])

    def _upload(self, adapter: int, rank: int, rows: int) -> None:
        values = self._scales[:rows, adapter].repeat(rank)
        self._backend.upload(values, self._buffers[adapter, rank][: len(values)])
