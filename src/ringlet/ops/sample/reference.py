"""llama.cpp's order: penalties, top-k, top-p, min-p, and the temperature last. A cut keeps all that tie."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Draw(NamedTuple):
    """How to draw one token."""

    slot: int  # of `latest`, which receives it
    history: Sequence[int] = ()  # the tokens to penalize
    uniform: float = 0.0  # in [0, 1): picks among the candidates, in the order of their ids
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


def penalize(logits: Tensor, history: Tensor, draw: Draw) -> Tensor:
    counts = history.bincount(minlength=len(logits))
    lowered = torch.where(logits > 0, logits / draw.repeat_penalty, logits * draw.repeat_penalty)
    return torch.where(counts > 0, lowered - counts * draw.frequency_penalty - draw.presence_penalty, logits)


def choose(logits: Tensor, draw: Draw) -> int:
    if draw.temperature == 0:
        return int(logits.argmax())
    ranked = logits.topk(min(draw.top_k or len(logits), len(logits))).values
    ranked = logits[logits >= ranked[-1]].sort(descending=True).values.double()
    if draw.top_p < 1:
        ranked = ranked[: int((ranked.softmax(0).cumsum(0) < draw.top_p).sum()) + 1]
    floor = max(ranked[-1], ranked[0] + math.log(draw.min_p)) if draw.min_p else ranked[-1]
    weights = torch.where(logits >= floor, ((logits.double() - ranked[0]) / draw.temperature).exp(), 0)
    return int((weights.cumsum(0) <= draw.uniform * weights.sum()).sum().clamp(max=len(logits) - 1))
