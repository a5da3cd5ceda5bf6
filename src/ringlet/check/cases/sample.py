"""Drawing tokens."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ringlet.check.case import CallCase, Case
from ringlet.check.inputs import normal
from ringlet.device import CPU, Device
from ringlet.ops.batch import Batch, Bucket
from ringlet.ops.op import Context, Store
from ringlet.ops.sample import Draw, Sampler

CUTS = [(40, 0.95, 0.05), (1, 1, 0), (0, 0.9, 0), (0, 1, 0), (100, 1, 0), (5000, 0.5, 0), (10**6, 1, 0.01)]


def draw_on(
    device: Device, logits: Tensor, draws: Sequence[Draw], drawable: Sequence[int] | None = None
) -> list[int]:
    latest = torch.zeros(len(logits) + 1, dtype=torch.int32, device=device.place)
    batch = Batch(Bucket(len(logits), 0), device, max_pages=0, latest=latest)
    allowed = torch.tensor(drawable or [1] * logits.shape[1], dtype=torch.int8, device=device.place)
    context = Context(device, Store(device), batch, {})
    sampler = Sampler(context, logits.to(device.place, copy=True), allowed, max_history=64)
    sampler.load(draws)
    for launch in sampler.bind():
        launch()
    return latest.tolist()[: len(draws)]


def sampling(vocabulary: int) -> CallCase:
    draws = [Draw(slot, [5, 8000], 0.07 + 0.13 * slot, 1.5, *cuts, 1.2) for slot, cuts in enumerate(CUTS)]

    def tokens(device: Device, dtype: torch.dtype = torch.float32) -> Tensor:
        logits = 3 * normal(len(draws) + 1, vocabulary).to(dtype)  # the last row is padding
        return torch.tensor(draw_on(device, logits, draws))[:, None]

    return CallCase(tokens, lambda: tokens(CPU, torch.float64), tolerance=0)


def cases() -> Iterator[tuple[str, Case]]:
    yield "sample", sampling(9001)
