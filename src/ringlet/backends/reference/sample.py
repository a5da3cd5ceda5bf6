"""Sampling in llama.cpp's order: penalties, top-k, top-p, min-p, then the temperature. Cuts keep all ties."""

import math

import torch
from torch import Tensor

from ringlet.backends.base import SamplingMetadata
from ringlet.backends.common.context import Context
from ringlet.backends.reference.lowering import computes
from ringlet.backends.reference.matmul import resolve_tokens
from ringlet.graph.ops.sample import Sample


@computes(Sample)
def _(op: Sample, context: Context, all_logits: Tensor) -> list[Tensor]:
    assert context.sampling
    latest, banned = context.batch.latest, context.sampling.allowed == 0
    for logits, params in zip(all_logits, context.sampling.loaded, strict=False):
        history = resolve_tokens(latest.new_tensor(params.history), latest)
        penalized = penalize(logits, history, params)
        latest[params.slot] = choose(penalized.masked_fill(banned, -torch.inf), params)
    return []


def penalize(logits: Tensor, history: Tensor, params: SamplingMetadata) -> Tensor:
    counts = history.bincount(minlength=len(logits))
    lowered = torch.where(logits > 0, logits / params.repeat_penalty, logits * params.repeat_penalty)
    lowered = lowered - counts * params.frequency_penalty - params.presence_penalty
    return torch.where(counts > 0, lowered, logits)


def choose(logits: Tensor, params: SamplingMetadata) -> int:
    if params.temperature == 0:
        return int(logits.argmax())
    ranked = logits.topk(min(params.top_k or len(logits), len(logits))).values
    ranked = logits[logits >= ranked[-1]].sort(descending=True).values.double()
    if params.top_p < 1:
        ranked = ranked[: int((ranked.softmax(0).cumsum(0) < params.top_p).sum()) + 1]
    floor = max(ranked[-1], ranked[0] + math.log(params.min_p)) if params.min_p else ranked[-1]
    weights = torch.where(logits >= floor, ((logits.double() - ranked[0]) / params.temperature).exp(), 0)
    return int((weights.cumsum(0) <= params.uniform * weights.sum()).sum().clamp(max=len(logits) - 1))
