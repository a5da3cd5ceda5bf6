"""Tiles and launches of the gated delta rule."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton.language import constexpr

from ringlet.errors import DeviceError
from ringlet.ops.batch import MAX_PREFILLS
from ringlet.ops.batch_gpu import most_tiles
from ringlet.ops.delta import GatedDelta
from ringlet.ops.delta.chunked import CHUNK, Solved, scan_chunks, solve_chunks
from ringlet.ops.delta.inputs import Convolution, Gates, Shape, convolve_prefill
from ringlet.ops.delta.recurrent import delta_step
from ringlet.ops.kernel import KernelLaunch
from ringlet.ops.op import Context, Launch
from ringlet.ops.strided import Strided

HEAD_SIZES = (16, 32, 64, 128)
CONVOLVED_TOKENS = 16
STEP_VALUES, STEP_WARPS = 8, 1
SCAN_VALUES, SCAN_WARPS = 64, 4


def bind(context: Context, op: GatedDelta, inputs: Sequence[Tensor], out: Tensor) -> list[Launch]:
    if op.dim not in HEAD_SIZES:
        raise DeviceError(f"The GPU's delta rule has no kernel for heads of {op.dim}; use --device cpu.")
    store, batch = context.store, context.batch
    (mixed, alpha, beta), (rings, states) = map(Strided.of, inputs), context.caches[op]
    shape = Shape(*map(constexpr, (op.key_heads, op.value_heads, op.dim, op.taps.shape[1])))
    conv = Convolution(mixed, store.constant(op.taps), rings, op.eps, *map(constexpr, op.taps.shape))
    gates = Gates(alpha, beta, store.constant(op.rate), store.constant(op.bias), shape.VALUE_HEADS)
    launches = _bind_prefill(context, op, conv, gates, shape, out) if batch.bucket.prefill else []
    if batch.bucket.decodes:
        values = min(op.dim, STEP_VALUES)
        grid = op.dim // values, op.value_heads, batch.bucket.decodes
        arguments = conv, gates, shape, batch.decodes, states, out, values
        launches.append(KernelLaunch(delta_step, grid, context.device, *arguments, num_warps=STEP_WARPS))
    return launches


def _bind_prefill(
    context: Context, op: GatedDelta, conv: Convolution, gates: Gates, shape: Shape, out: Tensor
) -> list[Launch]:
    device, spans, tokens = context.device, context.batch.prefills, context.batch.bucket.prefill
    heads, channels, values = (len(out), op.value_heads), op.taps.shape[1], min(op.dim, SCAN_VALUES)
    qkv, decay, beta, *parts = context.store.scratch(
        ((len(out), channels), torch.float16),
        *[(heads, torch.float32)] * 2,
        *[((*heads, width), torch.float16) for width in (op.dim, op.dim, CHUNK.value)],
        (heads, torch.float32),
    )
    solved = Solved(*parts)
    return [
        KernelLaunch(
            convolve_prefill, (most_tiles(tokens, CONVOLVED_TOKENS), channels // op.dim), device,
            conv, gates, shape, spans, qkv, decay, beta, CONVOLVED_TOKENS,
        ),
        KernelLaunch(
            solve_chunks, (most_tiles(tokens, CHUNK.value), op.value_heads), device,
            qkv, decay, beta, shape, spans, solved,
        ),
        KernelLaunch(
            scan_chunks, (op.dim // values, op.value_heads, MAX_PREFILLS), device,
            qkv, solved, shape, spans, context.caches[op][1], out, values,
            num_warps=SCAN_WARPS, num_stages=3 if device.shared_memory > 200 << 10 else 1,
        ),
    ]  # fmt: skip
