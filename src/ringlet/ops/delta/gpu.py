"""Tiles and launches of the gated delta rule."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from ringlet.errors import DeviceError
from ringlet.ops.batch import MAX_PREFILLS, SHORT_PREFILL
from ringlet.ops.batch_gpu import load_span, locate_tile, most_tiles
from ringlet.ops.delta import GatedDelta, chunked
from ringlet.ops.delta.chunked import CHUNK, Heads, Solved, Spans, States
from ringlet.ops.delta.inputs import Convolution, Gates, Shape, convolve_prefill
from ringlet.ops.delta.recurrent import delta_short, delta_step
from ringlet.ops.kernel import KernelLaunch
from ringlet.ops.op import Context, Launch
from ringlet.ops.strided import Strided

HEAD_SIZES = (16, 32, 64, 128)
CONVOLVED_TOKENS = 16
STEP_VALUES, STEP_WARPS = 8, 1
SHORT_VALUES, SHORT_RUN = 4, 32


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
    device, table, tokens = context.device, context.batch.prefills, context.batch.bucket.prefill
    channels, keys, pool = op.taps.shape[1], op.key_heads * op.dim, context.caches[op][1]
    short = tokens <= SHORT_PREFILL
    qkv, decay, beta, *solved = context.store.scratch(
        ((len(out), channels), torch.float32 if short else torch.float16),
        *[((len(out), op.value_heads), torch.float32)] * 2,
        *chunked.solved_buffers(len(out), op.value_heads, op.dim, op.dim),
    )
    convolved = min(CONVOLVED_TOKENS, next_power_of_2(tokens))
    convolution = KernelLaunch(
        convolve_prefill, (most_tiles(tokens, convolved), channels // op.dim), device,
        conv, gates, shape, table, qkv, decay, beta, convolved,
    )  # fmt: skip
    if short:
        values, run = min(op.dim, SHORT_VALUES), min(op.dim, SHORT_RUN)
        grid, arguments = (op.dim // values, op.value_heads), (shape, table, qkv, decay, beta, pool, out)
        scan = KernelLaunch(delta_short, grid, device, *arguments, values, run, SHORT_PREFILL, num_warps=1)
        return [convolution, scan]
    q, k, v = map(Strided.of, qkv.tensor_split([keys, 2 * keys], 1))
    heads = Heads(
        q, k, v, decay, beta, shape.KEY_HEADS, shape.VALUE_HEADS, shape.DIM, shape.DIM, constexpr(False)
    )
    spans = Spans(table, load_span, locate_tile, MAX_PREFILLS, most_tiles(tokens, CHUNK.value))
    states = States(pool, pool, constexpr(1), shape.DIM)
    return [convolution, *chunked.bind(device, heads, spans, Solved(*solved), states, out, op.dim**-0.5)]
