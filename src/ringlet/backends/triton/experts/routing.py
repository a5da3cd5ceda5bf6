"""Chooses each token's top-k experts and, for the grouped GEMM, sorts the token-expert pairs by expert."""

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.common.device import Device
from ringlet.backends.common.routes import Routes
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.operands import UNIT, takes_int8
from ringlet.backends.triton.core.strided import Strided, load_row
from ringlet.graph.ops.moe import TINY_SUM, Router, TopKRoute

SORTED_AT_ONCE = 1024
INT_MIN = tl.constexpr(-(2**31))
TINY = tl.constexpr(TINY_SUM)


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Map a float's bits to an integer that sorts as the float does. The map is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def choose_experts(
    logits: Strided, Bias: tl.tensor, Chosen: tl.tensor, Weights: tl.tensor, Live: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, FIRST: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Take the top k on integer keys, which a warp reduces in one instruction, and which order NaNs too."""
    token = tl.program_id(0) - FIRST
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    slots = tl.arange(0, triton.next_power_of_2(TOP_K))
    pdl_launch_dependents()
    live, bias = tl.load(Live), tl.load(Bias + experts, experts < EXPERTS)
    pdl_wait()
    if token < live:
        biased = load_row(logits, token, experts, experts < EXPERTS) + bias
        keys = tl.where(experts < EXPERTS, _flip_negatives(biased.to(tl.int32, bitcast=True)), INT_MIN)
        chosen, tops = tl.zeros(slots.shape, tl.int32), tl.full(slots.shape, float("-inf"), tl.float32)
        for slot in tl.static_range(TOP_K):
            best = tl.max(keys, 0)
            expert = tl.min(tl.where(keys == best, experts, EXPERTS - 1), 0)
            keys = tl.where(experts == expert, INT_MIN, keys)
            chosen = tl.where(slots == slot, expert, chosen)
            tops = tl.where(slots == slot, _flip_negatives(best).to(tl.float32, bitcast=True), tops)
        weights = tl.exp(tops - tl.max(tops, 0))
        tl.store(Chosen + token * TOP_K + slots, chosen, slots < TOP_K)
        tl.store(Weights + token * TOP_K + slots, weights / tl.sum(weights, 0), slots < TOP_K)


@triton.jit
def _take_best(keys: tl.tensor, experts: tl.tensor, EXPERTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the largest key as a float, its expert, and the keys without it."""
    best = tl.max(keys, 0)
    expert = tl.min(tl.where(keys == best, experts, EXPERTS - 1), 0)
    rest = tl.where(experts == expert, INT_MIN, keys)
    return _flip_negatives(best).to(tl.float32, bitcast=True), expert, rest


@triton.jit
def _in_best_groups(
    keys: tl.tensor, experts: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, USED: tl.constexpr
) -> tl.tensor:
    """Keep the keys of the `USED` groups whose best two keys have the largest sums."""
    groups, ratings = tl.full(keys.shape, GROUPS, tl.int32), tl.full(keys.shape, INT_MIN, tl.int32)
    for group in tl.static_range(GROUPS):
        inside = (experts >= group * (EXPERTS // GROUPS)) & (experts < (group + 1) * (EXPERTS // GROUPS))
        first, _, rest = _take_best(tl.where(inside, keys, INT_MIN), experts, EXPERTS)
        second, _, rest = _take_best(rest, experts, EXPERTS)
        groups = tl.where(inside, group, groups)
        ratings = tl.where(inside, _flip_negatives((first + second).to(tl.int32, bitcast=True)), ratings)
    kept = tl.full(keys.shape, INT_MIN, tl.int32)
    for _place in tl.static_range(USED):
        best = groups == tl.min(tl.where(ratings == tl.max(ratings, 0), groups, GROUPS), 0)
        kept, ratings = tl.where(best, keys, kept), tl.where(best, INT_MIN, ratings)
    return kept


@triton.jit
def score_experts(
    logits: Strided, Bias: tl.tensor, Chosen: tl.tensor, Weights: tl.tensor, Live: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SelectionBias: tl.tensor, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, GROUPS_USED: tl.constexpr, RENORMALIZE: tl.constexpr, SCALE: tl.constexpr,
    FIRST: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Choose the experts of a router that is not plain, and so needs every expert's score."""
    token = tl.program_id(0) - FIRST
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    slots, real = tl.arange(0, triton.next_power_of_2(TOP_K)), experts < EXPERTS
    pdl_launch_dependents()
    live, bias = tl.load(Live), tl.load(Bias + experts, real, float("-inf"))
    steering = 0.0 if SelectionBias is None else tl.load(SelectionBias + experts, real, 0.0)
    pdl_wait()
    if token < live:
        biased = load_row(logits, token, experts, real) + bias
        scores = tl.sigmoid(biased) if SIGMOID else tl.softmax(biased, 0)
        keys = tl.where(real, _flip_negatives((scores + steering).to(tl.int32, bitcast=True)), INT_MIN)
        if GROUPS > 1:
            keys = _in_best_groups(keys, experts, EXPERTS, GROUPS, GROUPS_USED)
        chosen, weights = tl.zeros(slots.shape, tl.int32), tl.zeros(slots.shape, tl.float32)
        for slot in tl.static_range(TOP_K):
            _, expert, keys = _take_best(keys, experts, EXPERTS)
            chosen = tl.where(slots == slot, expert, chosen)
            weights = tl.where(slots == slot, tl.sum(tl.where(experts == expert, scores, 0.0), 0), weights)
        if RENORMALIZE:
            weights /= tl.sum(weights, 0) + TINY
        tl.store(Chosen + token * TOP_K + slots, chosen, slots < TOP_K)
        tl.store(Weights + token * TOP_K + slots, weights * SCALE, slots < TOP_K)


@triton.jit(do_not_specialize=["batches"])
def sort_pairs(
    Chosen: tl.tensor, Order: tl.tensor, Batches: tl.tensor, Live: tl.tensor, batches: tl.tensor,
    TOP_K: tl.constexpr, BATCH: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Sort the pairs, with one program per expert. An expert's batches begin at `start // BATCH + expert`,
    which leaves room for all earlier experts, so no program waits for another. Spare batches are empty."""
    expert = tl.program_id(0)
    pdl_launch_dependents()
    live = tl.load(Live) * TOP_K
    pdl_wait()
    earlier = tl.zeros([AT_ONCE], tl.int32)
    for first in range(0, live, AT_ONCE):
        pairs = first + tl.arange(0, AT_ONCE)
        earlier += (tl.load(Chosen + pairs, pairs < live, expert) < expert).to(tl.int32)
    start = tl.sum(earlier, 0)
    stop = start
    for first in range(0, live, AT_ONCE):
        pairs = first + tl.arange(0, AT_ONCE)
        own = (tl.load(Chosen + pairs, pairs < live, -1) == expert).to(tl.int32)
        tl.store(Order + (stop - 1 + tl.cumsum(own, 0)), pairs, own == 1)
        stop += tl.sum(own, 0)
    first_batch = start // BATCH + expert
    next_batch = tl.where(expert + 1 < tl.num_programs(0), stop // BATCH + expert + 1, batches)
    for batch in range(first_batch, next_batch):
        tl.store(Batches + 3 * batch, expert)
        tl.store(Batches + 3 * batch + 1, start + (batch - first_batch) * BATCH)
        tl.store(Batches + 3 * batch + 2, stop)


def uses_gemv(device: Device, tokens: int) -> bool:
    """Tell whether each token-expert pair runs as its own GEMV, as it does wherever operands are int8."""
    return takes_int8(device, tokens, UNIT)


def size_batches(router: Router, tokens: int, device: Device) -> tuple[int, int]:
    """Return the pairs per batch, about as many as an expert gets, and the most batches there can be."""
    pairs, most = tokens * router.top_k, 128 if device.target.matrix_instruction else 32
    most = min(most, 1 << (device.config.max_tile or most).bit_length() - 1)
    size = max(min(triton.next_power_of_2(triton.cdiv(pairs, router.experts)), most), 16)
    return size, pairs // size + router.experts


@lowers(TopKRoute)
def lower(op: TopKRoute, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    router, (logits,), (out,) = op.router, inputs, outputs
    device, live, tokens, routes = context.device, context.batch.live, len(out), Routes.of(router, out)
    arguments = Strided.of(logits), context.store.constant(router.bias), routes.chosen, routes.weights, live
    sizes = router.experts, router.top_k
    if router.is_plain:
        choosing = KernelLaunch(choose_experts, (tokens,), device, *arguments, *sizes, num_warps=1)
    else:
        choosing = KernelLaunch(
            score_experts, (tokens,), device, *arguments, *sizes, context.constant(router.selection_bias),
            router.sigmoid, router.groups, router.groups_used, router.renormalize, router.scale, num_warps=1,
        )  # fmt: skip
    if uses_gemv(device, tokens):
        return [choosing.fusable()]
    size, batches = size_batches(router, tokens, device)
    sorting = routes.chosen, routes.order, routes.batches, live, batches, router.top_k, size, SORTED_AT_ONCE
    return [choosing, KernelLaunch(sort_pairs, (router.experts,), device, *sorting)]
