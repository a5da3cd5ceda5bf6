"""A head norm, a binary op and the epilogue in one launch, so the op's result never reaches memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.concat import concat_by
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.epilogue import (
    EpilogueArgs,
    RowTiling,
    apply_epilogue,
    bind_epilogue,
    half_scale,
    tile_rows,
)
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait, prefetch, sigmoid
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.operands import Operand
from ringlet.backends.triton.core.strided import Strided, load_row
from ringlet.errors import DeviceError
from ringlet.graph.ops.elementwise import BinaryOp, Elementwise
from ringlet.graph.ops.view import Concat

WARP_COLUMNS = 256


@triton.jit
def copy(_: tl.tensor, x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * sigmoid(gate) * up


@triton.jit
def sigmoid_gate(gate: tl.tensor, x: tl.tensor) -> tl.tensor:
    return sigmoid(gate) * x


@triton.jit
def geglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """Compute GEGLU. GELU's tanh approximation is a sigmoid, since (1 + tanh u) / 2 = sigmoid(2u)."""
    return gate * sigmoid(gate * (1.59576912 + 0.0713548163 * gate * gate)) * up


@triton.jit
def bias_gelu(bias: tl.tensor, x: tl.tensor) -> tl.tensor:
    return geglu(bias + x, 1.0)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def soft_cap(cap: tl.tensor, x: tl.tensor) -> tl.tensor:
    return cap * (2 * sigmoid(2 * x / cap) - 1)


@triton.jit
def clamped_swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    gate = tl.minimum(gate, 7.0)
    return gate * sigmoid(1.702 * gate) * (tl.minimum(tl.maximum(up, -7.0), 7.0) + 1)


@triton.jit
def reglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return tl.maximum(gate, 0.0) * up


BINARY_OPS = {
    BinaryOp(f.__name__): f
    for f in (copy, add, swiglu, sigmoid_gate, geglu, multiply, soft_cap, clamped_swiglu, reglu)
} | {BinaryOp.BIAS_GELU: bias_gelu, BinaryOp.MAXIMUM: maximum, BinaryOp.MINIMUM: minimum}


class Source(NamedTuple):
    first: Strided
    last: Strided
    gain: Any  # the head norm's weight, or None
    eps: Any
    WIDTH: tl.constexpr
    HEAD: tl.constexpr  # columns that the head norm takes together
    KEY_HEADS: tl.constexpr  # the two head counts of `Rotation.regroup`; equal for no regrouping
    VALUE_HEADS: tl.constexpr


@triton.jit
def _compute(source: Source, FN: tl.constexpr, row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    inside = columns < source.WIDTH
    if source.KEY_HEADS != source.VALUE_HEADS:
        DIM: tl.constexpr = source.WIDTH // source.VALUE_HEADS
        REPEAT: tl.constexpr = source.VALUE_HEADS // source.KEY_HEADS
        head = columns // DIM
        columns = (head % REPEAT * source.KEY_HEADS + head // REPEAT) * DIM + columns % DIM
    first, last = load_row(source.first, row, columns, inside), load_row(source.last, row, columns, inside)
    if source.gain is not None:
        heads = tl.reshape(last, [columns.shape[0] // source.HEAD, source.HEAD])
        heads *= tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) / source.HEAD + source.eps)
        last = tl.reshape(heads, columns.shape) * tl.load(source.gain + columns % source.HEAD)
    return tl.where(inside, FN(first, last), 0.0)


@triton.jit
def _emit_tiles(
    source: Source, FN: tl.constexpr, epilogue: EpilogueArgs, row: tl.tensor, scale: tl.tensor,
    first: tl.tensor, COLUMNS: tl.constexpr, PROGRAMS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    peaks = tl.zeros([COLUMNS], tl.float32)
    for start in range(first * COLUMNS, source.WIDTH, PROGRAMS * COLUMNS):
        x = _compute(source, FN, row, start + tl.arange(0, COLUMNS))
        apply_epilogue(epilogue, x, row, start, scale, source.WIDTH)
        peaks = tl.maximum(peaks, tl.abs(x))
    return peaks


@triton.jit
def _join_peaks(Tally: tl.tensor, peak: tl.tensor, PROGRAMS: tl.constexpr) -> tl.tensor:
    """Reduce a row's peak over its programs. The last one gets it, and resets the tally; the others get 0."""
    tl.atomic_max(Tally, peak.to(tl.int32, bitcast=True), sem="relaxed")  # Magnitudes sort as their bits do.
    tl.debug_barrier()  # All of this program's stores must precede its arrival.
    bits = tl.full([], 0, tl.int32)
    if tl.atomic_add(Tally + 1, 1) == PROGRAMS - 1:
        bits = tl.atomic_xchg(Tally, 0, sem="relaxed")
        tl.store(Tally + 1, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def elementwise(
    source: Source, FN: tl.constexpr, epilogue: EpilogueArgs, Live: tl.tensor, Tallies: tl.tensor,
    COLUMNS: tl.constexpr, PROGRAMS: tl.constexpr, FIRST: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Compute one row. An fp16 row is written unscaled, and again in the rare case that it needs a scale."""
    program = tl.program_id(0) - FIRST
    row, tile = (program // PROGRAMS).to(tl.int64), program % PROGRAMS
    pdl_launch_dependents()
    live = tl.load(Live)
    if PROGRAMS > 1:
        prefetch(source.gain, source.HEAD, source.HEAD)
        if epilogue.signs is not None:
            first = tile * COLUMNS
            prefetch(epilogue.signs + first, source.WIDTH - first, COLUMNS)
    pdl_wait()
    if row < live:
        scale = tl.full([], 1.0, tl.float32)
        peaks = _emit_tiles(source, FN, epilogue, row, scale, tile, COLUMNS, PROGRAMS)
        if epilogue.data.dtype.element_ty == tl.float16:
            peak = tl.max(peaks, 0)
            if Tallies is not None:
                peak = _join_peaks(Tallies + 2 * row, peak, PROGRAMS)
            scale = half_scale(epilogue, peak)
            if scale != 1.0:
                _emit_tiles(source, FN, epilogue, row, scale, 0, COLUMNS, 1)


@lowers(Elementwise)
def lower(
    op: Elementwise, context: Context, inputs: TensorList, outputs: Sequence[Tensor | Operand]
) -> list[Launch]:
    inputs, (out,), norm = context.with_fixed_row(op, inputs), outputs, op.head_norm
    rows, width = out.shape
    if norm and norm.width & (norm.width - 1):
        raise DeviceError(
            f"The GPU normalizes heads of {norm.width} only inside attention; leave out no_fuse."
        )
    gain, eps, head = (context.store.constant(norm.weight), norm.eps, norm.width) if norm else (None, 0.0, 1)
    shape = map(tl.constexpr, (width, head, *(op.epilogue.regroup or (1, 1))))
    source = Source(Strided.of(inputs[0]), Strided.of(inputs[-1]), gain, eps, *shape)
    tile = tile_rows(rows, width, (op.epilogue.block, head), context.device)
    if rows == 1 and max(op.epilogue.block, head) <= WARP_COLUMNS:  # A lone warp needs no barriers.
        tile = RowTiling(WARP_COLUMNS, triton.cdiv(width, WARP_COLUMNS), 1)
    epilogue, tallies = bind_epilogue(context, op.epilogue, out), None
    if tile.programs > 1:  # Unlike a norm's programs, these read only their own tiles, so each takes one.
        tile = tile._replace(programs=triton.cdiv(width, tile.columns))
        if epilogue.data.dtype == torch.float16:
            make = partial(inputs[0].new_zeros, 2 * rows, dtype=torch.int32)
            tallies = context.store.keep(("tallies", rows), make)
    launch = KernelLaunch(
        elementwise, (rows * tile.programs,), context.device, source, BINARY_OPS[op.fn],
        epilogue, context.batch.live, tallies, tile.columns, tile.programs, num_warps=tile.warps,
    )  # fmt: skip
    return [launch.fusable()]


lowers(Concat)(concat_by(lower))
