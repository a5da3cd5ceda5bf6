"""Narrows a step's routes to the hits of the expert cache, or to its misses."""

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.common.routes import Routes
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.experts import routing
from ringlet.graph.ops.expert_cache import CachedRoute


@triton.jit
def narrow_routes(
    Chosen: tl.tensor, Weights: tl.tensor, Slots: tl.tensor, Live: tl.tensor, TOP_K: tl.constexpr,
    HITS: tl.constexpr,
) -> None:  # fmt: skip
    """A pair that is dropped goes to the first expert, with a weight of 0."""
    token, choices = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TOP_K))
    pairs, inside = token * TOP_K + choices, choices < TOP_K
    pdl_launch_dependents()
    live = tl.load(Live)
    pdl_wait()
    if token < live:
        chosen = tl.load(Chosen + pairs, inside, 0)
        slots = tl.load(Slots + chosen)
        kept = slots >= 0 if HITS else slots < 0
        tl.store(Chosen + pairs, tl.where(kept, slots if HITS else chosen, 0), inside)
        tl.store(Weights + pairs, 0.0, inside & ~kept)


@lowers(CachedRoute)
def lower(op: CachedRoute, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    choosing, *sorting = routing.lower(op, context, inputs, outputs)
    routes, slots = Routes.of(op.router, outputs[0]), context.constant(op.cache.slots)
    arguments = routes.chosen, routes.weights, slots, context.batch.live, op.router.top_k, op.hits
    narrowing = KernelLaunch(narrow_routes, (len(outputs[0]),), context.device, *arguments, num_warps=1)
    return [choosing, narrowing, *sorting]
