"""Draws a token from each row of logits, and leaves it on the device for the next step."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ringlet.ops.batch import resolve_tokens
from ringlet.ops.op import Context, Launch
from ringlet.ops.sample import reference
from ringlet.ops.sample.reference import Draw

__all__ = ["DRAW_FIELDS", "Draw", "Sampler"]

DRAW_FIELDS = 12  # four int32 and seven fp32, as `Sampler.load` writes them, and one spare


class Sampler:
    """`drawable` is int8, 0 for the ids that are never drawn. It may overwrite the logits."""

    def __init__(self, context: Context, logits: Tensor, drawable: Tensor, *, max_history: int) -> None:
        self.context, self.logits, self.drawable = context, logits, drawable
        self.table = logits.new_zeros(len(logits) * DRAW_FIELDS + max_history, dtype=torch.int32)
        self._draws: Sequence[Draw] = ()

    def load(self, draws: Sequence[Draw]) -> None:
        self._draws, start = draws, len(self.logits) * DRAW_FIELDS
        history = list(chain.from_iterable(draw.history for draw in draws))
        table = np.zeros(start + len(history), np.int32)
        table[start:], entries = history, table[:start].reshape(-1, DRAW_FIELDS)
        entries[:, 0] = -1  # padding has no slot
        for entry, d in zip(entries, draws, strict=False):
            entry[:4] = d.slot, start, len(d.history), min(d.top_k, len(self.drawable))
            cuts = d.uniform, d.temperature, d.top_p, d.min_p
            entry.view(np.float32)[4:11] = *cuts, d.repeat_penalty, d.presence_penalty, d.frequency_penalty
            start += len(d.history)
        self.context.device.upload(torch.from_numpy(table), self.table[: len(table)])

    def bind(self) -> list[Launch]:
        if self.context.device.kernels == "triton":
            from ringlet.ops.sample import gpu

            return gpu.bind(self.context, self.logits, self.drawable, self.table)
        if self.context.device.kernels == "numba":
            from ringlet.ops.sample import cpu

            return cpu.bind(self.context, self.logits, self.drawable, self.table)
        return [self._run_reference]

    def _run_reference(self) -> None:
        latest = self.context.batch.latest
        for logits, draw in zip(self.logits, self._draws, strict=False):
            history = resolve_tokens(latest.new_tensor(draw.history), latest)
            logits = reference.penalize(logits, history, draw).masked_fill(self.drawable == 0, -torch.inf)
            latest[draw.slot] = reference.choose(logits, draw)
