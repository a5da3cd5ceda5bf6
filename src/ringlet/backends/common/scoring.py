"""Attention's masking and score modifiers: causality, window, ALiBi, soft cap and sinks."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ringlet.backends.common.context import Context
from ringlet.graph.ops.attention import Attention


class Scoring(NamedTuple):
    """The options of attention. The last query stands at the last key's position."""

    scale: float
    causal: bool = True
    mask: Tensor | None = None  # [batch, heads, queries, keys]: true to attend, or a number to add
    alibi_slopes: Tensor | None = None  # [batch, heads]
    softcap: float | None = None
    window: int | None = None  # A query does not see keys at this distance or beyond.
    sinks: Tensor | None = None  # [heads]: attention sinks, each a score that has no value
    key_ranges: Tensor | None = None  # the batch's table, which then stands in for the causal mask

    @classmethod
    def of(cls, op: Attention, context: Context) -> Self:
        scoring = cls(op.scale or op.dim**-0.5, op.causal, window=op.window, sinks=context.constant(op.sinks))
        return scoring._replace(causal=False, key_ranges=context.batch.key_ranges) if op.ranged else scoring

    def weigh(self, products: Tensor, queries: slice, past: int) -> Tensor:
        """Turn q·k, `[batch, heads, queries, keys]`, into each key's weight. Query 0 stands at `past`."""
        keys, place = products.shape[-1], products.device
        distance = torch.arange(past, keys, device=place)[queries, None] - torch.arange(keys, device=place)
        scores = products * self.scale
        if self.softcap is not None:
            scores = (scores / self.softcap).tanh() * self.softcap
        if self.alibi_slopes is not None:
            scores = scores - self.alibi_slopes[..., None, None] * distance.abs()
        if self.mask is not None:
            mask = self.mask[:, :, queries]
            scores = scores if mask.dtype == torch.bool else scores + mask
            scores = scores.where(mask if mask.dtype == torch.bool else ~mask.isneginf(), -torch.inf)
        if self.causal:
            scores = scores.where(distance >= 0, -torch.inf)
        if self.window is not None:
            apart = distance.abs() if self.key_ranges is None else distance
            scores = scores.where(apart < self.window, -torch.inf)
        if self.sinks is not None:
            sinks = self.sinks[:, None, None].expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks.to(scores)], -1)
        sees_nothing = scores.isneginf().all(-1, keepdim=True)
        return scores.softmax(-1)[..., :keys].masked_fill(sees_nothing, 0)
