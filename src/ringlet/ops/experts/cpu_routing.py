"""The top experts of each token, and the pairs sorted into one batch for each expert that has any."""

import numpy as np
from torch import Tensor

from ringlet.ops.cpu.arithmetic import Rows
from ringlet.ops.cpu.kernel import CpuLaunch, jit
from ringlet.ops.cpu.values import Pointer
from ringlet.ops.cpu.vector import view
from ringlet.ops.experts.routes import Router
from ringlet.ops.op import Context, Launch
from ringlet.ops.sink.cpu import TASK_ROWS


@jit
def rank_experts(
    task: int, scratch: Pointer, logits: Rows, bias: Pointer, chosen: Pointer, weights: Pointer,
    experts: int, slots: int, live: Pointer,
) -> None:  # fmt: skip
    """An insertion sort, whose losers fall into a spare last place. NaNs still fill every slot."""
    tops, names = scratch, view(scratch + (slots + 1), "int32")
    for token in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, live[0])):
        for expert in range(experts):
            logit, place = logits.start[token * logits.stride + expert] + bias[expert], min(expert, slots)
            while place > 0 and logit > tops[place - 1]:
                tops[place], names[place] = tops[place - 1], names[place - 1]
                place -= 1
            tops[place], names[place] = logit, expert
        best, total = tops[0], 0.0
        for slot in range(slots):
            tops[slot] = np.exp(tops[slot] - best)
            total += tops[slot]
        for slot in range(slots):
            chosen[token * slots + slot], weights[token * slots + slot] = names[slot], tops[slot] / total


@jit
def batch_pairs(
    task: int, scratch: Pointer, chosen: Pointer, order: Pointer, batches: Pointer, count: int,
    experts: int, slots: int, live: Pointer,
) -> None:  # fmt: skip
    """A counting sort. Spare batches are empty."""
    places, batch, start = view(scratch, "int32"), 0, 0
    for expert in range(experts):
        places[expert] = 0
    for pair in range(live[0] * slots):
        places[chosen[pair]] += 1
    for expert in range(experts):
        stop = start + places[expert]
        if stop > start:
            batches[3 * batch], batches[3 * batch + 1], batches[3 * batch + 2] = expert, start, stop
            batch += 1
        places[expert], start = start, stop
    for word in range(3 * batch, 3 * count):
        batches[word] = 0
    for pair in range(live[0] * slots):
        order[places[chosen[pair]]] = pair
        places[chosen[pair]] += 1


def count_batches(router: Router, tokens: int) -> int:
    return min(tokens * router.slots, router.experts)


def bind(context: Context, router: Router, logits: Tensor, out: Tensor) -> list[Launch]:
    device, routes = context.device, router.carve(out)
    sizes = router.experts, router.slots, context.batch.live
    ranking = Rows.of(logits), router.bias, routes.chosen, routes.weights, *sizes
    batching = routes.chosen, routes.order, routes.batches, count_batches(router, len(out)), *sizes
    return [
        CpuLaunch(rank_experts, -(-len(out) // TASK_ROWS), device, *ranking, scratch=2 * (router.slots + 1)),
        CpuLaunch(batch_pairs, 1, device, *batching, scratch=router.experts),
    ]
