"""Head norm, formula, signs, Hadamard and rounding in one launch: the product never reaches memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.ops.elementwise import Elementwise
from ringlet.ops.intrinsics import await_previous, release_next
from ringlet.ops.kernel import KernelLaunch
from ringlet.ops.op import Context, Launch
from ringlet.ops.sink.gpu import Outlet, bind_outlet, emit, half_scale, tile_rows
from ringlet.ops.strided import Strided, load_row


@triton.jit
def copy(_: tl.tensor, x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@triton.jit
def sigmoid_gate(gate: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(gate) * x


@triton.jit
def geglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """GELU by tanh, which is a sigmoid too: (1 + tanh u) / 2 = sigmoid(2u)."""
    return gate * tl.sigmoid(gate * (1.59576912 + 0.0713548163 * gate * gate)) * up


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def soft_cap(cap: tl.tensor, x: tl.tensor) -> tl.tensor:
    return cap * (2 * tl.sigmoid(2 * x / cap) - 1)


@triton.jit
def clamped_swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    gate = tl.minimum(gate, 7.0)
    return gate * tl.sigmoid(1.702 * gate) * (tl.minimum(tl.maximum(up, -7.0), 7.0) + 1)


FORMULAS = {
    f.__name__: f for f in (copy, add, swiglu, sigmoid_gate, geglu, multiply, soft_cap, clamped_swiglu)
}


class Source(NamedTuple):
    first: Strided
    last: Strided
    gain: Any  # of the head norm, or None
    eps: Any
    WIDTH: tl.constexpr
    HEAD: tl.constexpr  # columns that the head norm takes together
    KEY_HEADS: tl.constexpr  # the two head counts of `Rotation.regroup`; equal for no regrouping
    VALUE_HEADS: tl.constexpr


@triton.jit
def _compute(source: Source, FORMULA: tl.constexpr, row: tl.tensor, columns: tl.tensor) -> tl.tensor:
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
    return tl.where(inside, FORMULA(first, last), 0.0)


@triton.jit
def _emit_tiles(
    source: Source, FORMULA: tl.constexpr, outlet: Outlet, row: tl.tensor, scale: tl.tensor, first: tl.tensor,
    COLUMNS: tl.constexpr, PROGRAMS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    peaks = tl.zeros([COLUMNS], tl.float32)
    for start in range(first * COLUMNS, source.WIDTH, PROGRAMS * COLUMNS):
        x = _compute(source, FORMULA, row, start + tl.arange(0, COLUMNS))
        emit(outlet, x, row, start, scale, source.WIDTH)
        peaks = tl.maximum(peaks, tl.abs(x))
    return peaks


@triton.jit
def _join_peaks(Tally: tl.tensor, peak: tl.tensor, PROGRAMS: tl.constexpr) -> tl.tensor:
    """The last of a row's programs to arrive gets the row's peak, and clears the tally. The others get 0."""
    tl.atomic_max(Tally, peak.to(tl.int32, bitcast=True), sem="relaxed")  # magnitudes order as their bits do
    tl.debug_barrier()  # all of this program's stores are behind its arrival
    bits = tl.full([], 0, tl.int32)
    if tl.atomic_add(Tally + 1, 1) == PROGRAMS - 1:
        bits = tl.atomic_xchg(Tally, 0, sem="relaxed")
        tl.store(Tally + 1, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def elementwise(
    source: Source, FORMULA: tl.constexpr, outlet: Outlet, Live: tl.tensor, Tallies: tl.tensor,
    COLUMNS: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    """An fp16 row is written unscaled, and again in the rare case that it turns out to need a scale."""
    row = tl.program_id(0).to(tl.int64)
    release_next()
    live = tl.load(Live)
    await_previous()
    if row < live:
        scale = tl.full([], 1.0, tl.float32)
        peaks = _emit_tiles(source, FORMULA, outlet, row, scale, tl.program_id(1), COLUMNS, PROGRAMS)
        if outlet.data.dtype.element_ty == tl.float16:
            peak = tl.max(peaks, 0)
            if Tallies is not None:
                peak = _join_peaks(Tallies + 2 * row, peak, PROGRAMS)
            scale = half_scale(outlet, peak)
            if scale != 1.0:
                _emit_tiles(source, FORMULA, outlet, row, scale, 0, COLUMNS, 1)


def bind(context: Context, op: Elementwise, inputs: Sequence[Tensor], out: Tensor) -> list[Launch]:
    rows, width = out.shape
    norm = op.head_norm
    gain, eps, head = (context.store.constant(norm.weight), norm.eps, norm.width) if norm else (None, 0.0, 1)
    shape = map(tl.constexpr, (width, head, *(op.sink.regroup or (1, 1))))
    source = Source(Strided.of(inputs[0]), Strided.of(inputs[-1]), gain, eps, *shape)
    tile = tile_rows(rows, width, (op.sink.block, head), context.device)
    outlet, tallies = bind_outlet(context, op.sink, out), None
    if tile.programs > 1:  # unlike a norm's, these programs read only their own tiles
        tile = tile._replace(programs=triton.cdiv(width, tile.columns))
        if outlet.data.dtype == torch.float16:
            tallies = context.store.keep(
                ("tallies", rows), lambda: out.new_zeros(2 * rows, dtype=torch.int32)
            )
    launch = KernelLaunch(
        elementwise, (rows, tile.programs), context.device, source, FORMULAS[op.formula],
        outlet, context.batch.live, tallies, tile.columns, tile.programs, num_warps=tile.warps,
    )  # fmt: skip
    return [launch]
