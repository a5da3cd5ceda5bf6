"""What the experts' kernels share: `ExpertWeights` as a kernel's argument, and the shared expert's term."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringlet.backends.common.context import Context
from ringlet.backends.triton.core.strided import Strided, load_row
from ringlet.graph.ops.moe import Router
from ringlet.weights import ExpertWeights


class Slabs(NamedTuple):
    scales: Any
    bias: Any  # None for no bias
    HEIGHT: tl.constexpr
    PARTS: tl.constexpr
    EXPERT_STEP: tl.constexpr
    PART_STEP: tl.constexpr
    TOP_K: tl.constexpr


def bind_slabs(context: Context, router: Router, weights: ExpertWeights) -> Slabs:
    facts = map(tl.constexpr, (weights.height, weights.parts, *weights.steps, router.top_k))
    return Slabs(context.store.constant(weights.scales), context.constant(weights.bias), *facts)


@triton.jit
def finish(slabs: Slabs, slab: tl.tensor, row: tl.tensor, product: tl.tensor) -> tl.tensor:
    """Apply a slab's scale and bias. `row` counts from the slab's first row, and must lie inside it."""
    product *= tl.load(slabs.scales + slab)
    if slabs.bias is not None:
        product += tl.load(slabs.bias + slab * slabs.HEIGHT + row)
    return product


@triton.jit
def add_shared(
    total: tl.tensor, gate: Strided, shared: Strided, token: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    if gate is not None:
        opening = tl.sigmoid(tl.load(gate.start + token.to(tl.int64) * gate.STRIDE))
        total += opening * load_row(shared, token, columns, mask)
    elif shared is not None:
        total += load_row(shared, token, columns, mask)
    return total
