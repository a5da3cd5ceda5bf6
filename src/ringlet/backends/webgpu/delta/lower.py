"""Binds the convolution, the gated delta rule, Mamba-2's scan and the shift."""

import math
from typing import Any

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Array, GpuBuffer, Scalars, Vectors
from ringlet.backends.webgpu.core.context import BufferList, Context, ceil_div
from ringlet.graph.ops.ssm import CausalConv1d, DeltaRule, Recurrence, SelectiveScan, Shift

THREADS = 128
CHUNK = 32  # tokens that a thread convolves
STAGED = 2048  # elements of each of a recurrence's two vectors in workgroup memory
LANES = 8  # threads that share a row of a state


def bind_convolution(
    op: CausalConv1d, context: Context, x: GpuBuffer, rings: GpuBuffer, out: GpuBuffer
) -> Launch:
    context.require(len(op.taps) <= CHUNK, f"a convolution of {len(op.taps)} taps")
    grid = ceil_div(x.width, THREADS), ceil_div(context.batch.bucket.prefill or 1, CHUNK), context.sequences
    arguments = _ring_arguments(op, context, x, rings) | context.batch_arguments()
    return context.launch("delta/convolve", grid, THREADS=THREADS, CHUNK=CHUNK, out=Scalars(out), **arguments)


def _ring_arguments(
    op: CausalConv1d, context: Context, x: GpuBuffer, rings: GpuBuffer, **constants: np.ndarray
) -> dict[str, Any]:
    """Return the arguments of `ring.wgsl`, with further arrays among the constants."""
    shape = {"TAPS": len(op.taps), "CHANNELS": x.width, "SILU": op.silu}
    arrays = context.constants(CONV_WEIGHTS=op.taps, CONV_BIAS=op.bias, **constants)
    return shape | arrays | {"x": Scalars(x), "rings": Array(rings)}


def bind_recurrence(
    template: str, op: Recurrence, context: Context, mixed: GpuBuffer, out: GpuBuffer,
    constants: dict[str, np.ndarray], **arguments: Any,
) -> list[Launch]:  # fmt: skip
    (*rings, states), (heads, rows, columns), launches = context.caches[op.cache], op.state_shape, []
    context.require(rows % 4 == columns % 4 == 0, "heads that 4 does not divide")
    if op.conv and not context.batch.bucket.prefill:
        arguments |= _ring_arguments(op.conv, context, mixed, rings[0], **constants)
    else:
        if op.conv:
            (convolved,) = context.store.scratch(mixed.shape)
            launches.append(bind_convolution(op.conv, context, mixed, rings[0], convolved))
            mixed = convolved
        arguments |= {"mixed": Vectors(mixed), "channels": Scalars(mixed)} | context.constants(**constants)
    lanes = math.gcd(columns // 4, LANES)
    chunk = min(THREADS // LANES, STAGED // columns, context.batch.bucket.prefill or 1)
    grid = ceil_div(rows * lanes, THREADS), heads, context.sequences
    recur = context.launch(
        f"delta/{template}", grid, 16 * len(out) * states.width, THREADS=THREADS, LANES=lanes,
        CHUNK=chunk, HEADS=heads, ROWS=rows, COLUMNS=columns, states=Array(states, "vec4f"),
        out=Scalars(out), **context.batch_arguments(), **arguments,
    )  # fmt: skip
    return [*launches, recur]


@lowers(CausalConv1d)
def lower_convolution(
    op: CausalConv1d, context: Context, inputs: BufferList, outputs: BufferList
) -> list[Launch]:
    return [bind_convolution(op, context, inputs[0], context.caches[op.cache][0], outputs[0])]


@lowers(DeltaRule)
def lower_delta_rule(
    op: DeltaRule, context: Context, inputs: BufferList, outputs: BufferList
) -> list[Launch]:
    qkv, alpha, beta = inputs
    return bind_recurrence(
        "delta_rule", op, context, qkv, outputs[0], {"RATE": op.rate, "BIAS": op.bias},
        KEY_HEADS=op.key_heads, GROUPED=op.grouped, EPS=float(op.eps), alpha=Scalars(alpha),
        beta=Scalars(beta),
    )  # fmt: skip


@lowers(SelectiveScan)
def lower_scan(op: SelectiveScan, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    mixed, steps, z = inputs
    return bind_recurrence(
        "selective_scan", op, context, mixed, outputs[0], {"RATE": op.rate, "BIAS": op.bias, "SKIP": op.skip},
        GROUPS=op.groups, steps=Scalars(steps), z=Scalars(z),
    )  # fmt: skip


@lowers(Shift)
def lower_shift(op: Shift, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    buffers = {
        "x": Scalars(inputs[0]),
        "last": Array(context.caches[op.cache][0]),
        "out": Scalars(outputs[0]),
    }
    grid = ceil_div(op.width, THREADS), context.sequences
    arguments = buffers | context.batch_arguments()
    return [context.launch("delta/shift", grid, THREADS=THREADS, WIDTH=op.width, **arguments)]
