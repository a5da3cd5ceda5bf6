"""What the experts' GPU kernels share: a bank's facts as an argument, and the shared expert's term."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringlet.ops.experts.bank import Bank
from ringlet.ops.experts.routes import Router
from ringlet.ops.op import Context
from ringlet.ops.strided import Strided, load_row


class Slabs(NamedTuple):
    scales: Any
    bias: Any  # or None
    HEIGHT: tl.constexpr
    PARTS: tl.constexpr
    EXPERT_STEP: tl.constexpr
    PART_STEP: tl.constexpr
    SLOTS: tl.constexpr


def bind_slabs(context: Context, router: Router, bank: Bank) -> Slabs:
    bias = None if bank.bias is None else context.store.constant(bank.bias)
    facts = map(tl.constexpr, (bank.height, bank.parts, *bank.steps, router.slots))
    return Slabs(context.store.constant(bank.scales), bias, *facts)


@triton.jit
def finish(slabs: Slabs, slab: tl.tensor, row: tl.tensor, product: tl.tensor) -> tl.tensor:
    """`row` counts from the slab's first, and is inside it."""
    product *= tl.load(slabs.scales + slab)
    if slabs.bias is not None:
        product += tl.load(slabs.bias + slab * slabs.HEIGHT + row)
    return product


@triton.jit
def add_shared(
    total: tl.tensor, gate: Strided, shared: Strided, token: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    if shared is not None:
        opening = tl.sigmoid(tl.load(gate.start + token.to(tl.int64) * gate.STRIDE))
        total += opening * load_row(shared, token, columns, mask)
    return total
