"""Chooses each token's top-k experts, and sorts the token-expert pairs into one batch per chosen expert."""

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.common.routes import Routes
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows
from ringlet.backends.cpu.core.epilogue import TASK_ROWS
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import view
from ringlet.graph.ops.moe import Router, TopKRoute


@jit
def rank_experts(
    task: int, scratch: Pointer, logits: Rows, bias: Pointer, chosen: Pointer, weights: Pointer,
    experts: int, top_k: int, live: Pointer,
) -> None:  # fmt: skip
    """Take the top k by an insertion sort with a spare last place. Even NaN logits fill every slot."""
    tops, names = scratch, view(scratch + (top_k + 1), "int32")
    for token in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, live[0])):
        for expert in range(experts):
            logit, place = logits.start[token * logits.stride + expert] + bias[expert], min(expert, top_k)
            while place > 0 and logit > tops[place - 1]:
                tops[place], names[place] = tops[place - 1], names[place - 1]
                place -= 1
            tops[place], names[place] = logit, expert
        best, total = tops[0], 0.0
        for slot in range(top_k):
            tops[slot] = np.exp(tops[slot] - best)
            total += tops[slot]
        for slot in range(top_k):
            chosen[token * top_k + slot], weights[token * top_k + slot] = names[slot], tops[slot] / total


@jit
def batch_pairs(
    task: int, scratch: Pointer, chosen: Pointer, order: Pointer, batches: Pointer, count: int,
    experts: int, top_k: int, live: Pointer,
) -> None:  # fmt: skip
    """Group the pairs by expert with a counting sort. Spare batches are empty."""
    places, batch, start = view(scratch, "int32"), 0, 0
    for expert in range(experts):
        places[expert] = 0
    for pair in range(live[0] * top_k):
        places[chosen[pair]] += 1
    for expert in range(experts):
        stop = start + places[expert]
        if stop > start:
            batches[3 * batch], batches[3 * batch + 1], batches[3 * batch + 2] = expert, start, stop
            batch += 1
        places[expert], start = start, stop
    for word in range(3 * batch, 3 * count):
        batches[word] = 0
    for pair in range(live[0] * top_k):
        order[places[chosen[pair]]] = pair
        places[chosen[pair]] += 1


def count_batches(router: Router, tokens: int) -> int:
    return min(tokens * router.top_k, router.experts)


@lowers(TopKRoute)
def lower(op: TopKRoute, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    router, (logits,), (out,) = op.router, inputs, outputs
    device, routes = context.device, Routes.of(router, out)
    sizes = router.experts, router.top_k, context.batch.live
    ranking = Rows.of(logits), context.constant(router.bias), routes.chosen, routes.weights, *sizes
    batching = routes.chosen, routes.order, routes.batches, count_batches(router, len(out)), *sizes
    tasks = -(-len(out) // TASK_ROWS)
    rank = CpuLaunch(rank_experts, tasks, device, *ranking, scratch=2 * (router.top_k + 1))
    return [rank, CpuLaunch(batch_pairs, 1, device, *batching, scratch=router.experts)]
