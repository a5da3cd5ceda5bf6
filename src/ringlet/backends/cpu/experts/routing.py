"""Chooses each token's top-k experts, and sorts the token-expert pairs into one batch per chosen expert."""

from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.common.routes import Routes
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows
from ringlet.backends.cpu.core.context import Arrays, Context
from ringlet.backends.cpu.core.epilogue import TASK_ROWS
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import view
from ringlet.graph.ops.expert_cache import MISSING, CachedRoute
from ringlet.graph.ops.moe import TINY_SUM, Router, TopKRoute


class Rule(NamedTuple):
    """A `Router` as a kernel's argument."""

    bias: Any
    selection_bias: Any
    is_plain: bool
    sigmoid: bool
    groups: int
    groups_used: int
    renormalize: bool
    scale: float


@jit
def _take_best(keys: Pointer, count: int, tops: Pointer, names: Pointer, wanted: int) -> None:
    """Take the largest keys by an insertion sort with a spare last place. Even NaNs fill every slot."""
    for name in range(count):
        key, place = keys[name], min(name, wanted)
        while place > 0 and key > tops[place - 1]:
            tops[place], names[place] = tops[place - 1], names[place - 1]
            place -= 1
        tops[place], names[place] = key, name


@jit
def _softmax(x: Pointer, count: int) -> None:
    best, total = x[0], 0.0
    for i in range(count):
        best = max(best, x[i])
    for i in range(count):
        x[i] = np.exp(x[i] - best)
        total += x[i]
    for i in range(count):
        x[i] = x[i] / total


@jit
def _drop_groups(
    keys: Pointer, experts: int, rule: Rule, ratings: Pointer, tops: Pointer, names: Pointer
) -> None:
    """Set to -inf the keys of all but the groups whose best two keys have the largest sums."""
    size = experts // rule.groups
    for group in range(rule.groups):
        _take_best(keys + group * size, size, tops, names, 2)
        ratings[group] = tops[0] + tops[1]
    _take_best(ratings, rule.groups, tops, names, rule.groups)
    for place in range(rule.groups_used, rule.groups):
        for i in range(size):
            keys[names[place] * size + i] = -np.inf


@jit
def rank_experts(
    task: int, scratch: Pointer, logits: Rows, rule: Rule, chosen: Pointer, weights: Pointer,
    experts: int, top_k: int, live: Pointer,
) -> None:  # fmt: skip
    room = experts + 1
    scores, keys, ratings, tops = scratch, scratch + room, scratch + 2 * room, scratch + 3 * room
    names = view(scratch + 4 * room, "int32")
    for token in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, live[0])):
        for expert in range(experts):
            logit = logits.start[token * logits.stride + expert] + rule.bias[expert]
            scores[expert] = 1 / (1 + np.exp(-logit)) if rule.sigmoid else logit
        if not (rule.sigmoid or rule.is_plain):
            _softmax(scores, experts)
        for expert in range(experts):
            keys[expert] = scores[expert] + rule.selection_bias[expert]
        if rule.groups > 1:
            _drop_groups(keys, experts, rule, ratings, tops, names)
        _take_best(keys, experts, tops, names, top_k)
        own, total = weights + token * top_k, TINY_SUM
        for slot in range(top_k):
            chosen[token * top_k + slot], own[slot] = names[slot], scores[names[slot]]
            total += own[slot]
        if rule.is_plain:
            _softmax(own, top_k)
        else:
            for slot in range(top_k):
                own[slot] = own[slot] * rule.scale / (total if rule.renormalize else 1.0)


@jit
def batch_pairs(
    task: int, scratch: Pointer, chosen: Pointer, order: Pointer, batches: Pointer, count: int,
    experts: int, top_k: int, live: Pointer,
) -> None:  # fmt: skip
    """Group the pairs that have an expert with a counting sort. Spare batches are empty."""
    places, batch, start = view(scratch, "int32"), 0, 0
    for expert in range(experts):
        places[expert] = 0
    for pair in range(live[0] * top_k):
        if chosen[pair] != MISSING:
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
        if chosen[pair] != MISSING:
            order[places[chosen[pair]]] = pair
            places[chosen[pair]] += 1


@jit
def narrow_pairs(
    task: int, scratch: Pointer, chosen: Pointer, weights: Pointer, slots: Pointer, counts: Pointer,
    top_k: int, hits: bool, live: Pointer,
) -> None:  # fmt: skip
    """Count each expert's pairs, and keep only the cache's hits, by their slots, or only its misses."""
    for pair in range(live[0] * top_k):
        expert = chosen[pair]
        counts[expert] += 1
        if (slots[expert] != MISSING) != hits:
            chosen[pair], weights[pair] = MISSING, 0.0
        elif hits:
            chosen[pair] = slots[expert]


def count_batches(router: Router, tokens: int) -> int:
    return min(tokens * router.top_k, router.experts)


@lowers(TopKRoute)
def lower(op: TopKRoute, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    router, (logits,), (out,) = op.router, inputs, outputs
    device, routes = context.device, Routes.of(router, out)
    sizes = router.experts, router.top_k, context.batch.live
    steering = np.zeros_like(router.bias) if router.selection_bias is None else router.selection_bias
    rule = Rule(
        context.constant(router.bias), context.constant(steering), router.is_plain, router.sigmoid,
        router.groups, router.groups_used, router.renormalize, float(router.scale),
    )  # fmt: skip
    ranking = Rows.of(logits), rule, routes.chosen, routes.weights, *sizes
    batching = routes.chosen, routes.order, routes.batches, count_batches(router, len(out)), *sizes
    tasks = -(-len(out) // TASK_ROWS)
    rank = CpuLaunch(rank_experts, tasks, device, *ranking, scratch=5 * (router.experts + 1))
    return [rank, CpuLaunch(batch_pairs, 1, device, *batching, scratch=router.experts)]


@lowers(CachedRoute)
def lower_cached(op: CachedRoute, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    (rank, batch), routes = lower(op, context, inputs, outputs), Routes.of(op.router, outputs[0])
    arguments = routes.chosen, routes.weights, op.cache.slots, op.cache.counts, op.router.top_k, op.hits
    return [rank, CpuLaunch(narrow_pairs, 1, context.device, *arguments, context.batch.live), batch]
