"""The top experts of each token and, for the matrix cores, the pairs sorted by expert."""

import triton
import triton.language as tl
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.experts.routes import Router
from ringlet.ops.intrinsics import await_previous, release_next
from ringlet.ops.kernel import KernelLaunch
from ringlet.ops.op import Context, Launch
from ringlet.ops.packed_matmul.orders import UNIT
from ringlet.ops.packed_matmul.policy import takes_int8
from ringlet.ops.strided import Strided, load_row

SORTED_AT_ONCE = 1024
LEAST = tl.constexpr(-(2**31))


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that orders as the float does. It is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def choose_experts(
    logits: Strided, Bias: tl.tensor, Chosen: tl.tensor, Weights: tl.tensor, Live: tl.tensor,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """A warp reduces integers in one instruction. They also order the NaNs that a padding row may hold."""
    token = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    slots = tl.arange(0, triton.next_power_of_2(SLOTS))
    release_next()
    live, bias = tl.load(Live), tl.load(Bias + experts, experts < EXPERTS)
    await_previous()
    if token < live:
        biased = load_row(logits, token, experts, experts < EXPERTS) + bias
        keys = tl.where(experts < EXPERTS, _flip_negatives(biased.to(tl.int32, bitcast=True)), LEAST)
        chosen, tops = tl.zeros(slots.shape, tl.int32), tl.full(slots.shape, float("-inf"), tl.float32)
        for slot in tl.static_range(SLOTS):
            best = tl.max(keys, 0)
            expert = tl.min(tl.where(keys == best, experts, EXPERTS - 1), 0)
            keys = tl.where(experts == expert, LEAST, keys)
            chosen = tl.where(slots == slot, expert, chosen)
            tops = tl.where(slots == slot, _flip_negatives(best).to(tl.float32, bitcast=True), tops)
        weights = tl.exp(tops - tl.max(tops, 0))
        tl.store(Chosen + token * SLOTS + slots, chosen, slots < SLOTS)
        tl.store(Weights + token * SLOTS + slots, weights / tl.sum(weights, 0), slots < SLOTS)


@triton.jit(do_not_specialize=["batches"])
def sort_pairs(
    Chosen: tl.tensor, Order: tl.tensor, Batches: tl.tensor, Live: tl.tensor, batches: tl.tensor,
    SLOTS: tl.constexpr, BATCH: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """A program to an expert. Its batches begin at `start // BATCH + expert`, which leaves room for those of
    the experts before it however they are cut, so no program needs another. Spare batches are empty."""
    expert = tl.program_id(0)
    release_next()
    live = tl.load(Live) * SLOTS
    await_previous()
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


def goes_by_pairs(device: Device, tokens: int) -> bool:
    """Whether each pair reads its expert's weights by itself. That is wherever operands are int8."""
    return takes_int8(device, tokens, UNIT)


def size_batches(router: Router, tokens: int, device: Device) -> tuple[int, int]:
    """The pairs in a batch, about as many as an expert gets, and the most batches that there can be."""
    pairs, most = tokens * router.slots, 128 if device.target.matrix_instruction else 32
    most = min(most, 1 << (device.settings.max_tile or most).bit_length() - 1)
    size = max(min(triton.next_power_of_2(triton.cdiv(pairs, router.experts)), most), 16)
    return size, pairs // size + router.experts


def bind(context: Context, router: Router, logits: Tensor, out: Tensor) -> list[Launch]:
    device, live, tokens, routes = context.device, context.batch.live, len(out), router.carve(out)
    choosing = KernelLaunch(
        choose_experts, (tokens,), device, Strided.of(logits), context.store.constant(router.bias),
        routes.chosen, routes.weights, live, router.experts, router.slots, num_warps=1,
    )  # fmt: skip
    if goes_by_pairs(device, tokens):
        return [choosing]
    size, batches = size_batches(router, tokens, device)
    arguments = routes.chosen, routes.order, routes.batches, live, batches, router.slots, size, SORTED_AT_ONCE
    return [choosing, KernelLaunch(sort_pairs, (router.experts,), device, *arguments)]
