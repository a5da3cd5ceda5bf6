"""Lowers the causal convolution and the gated delta rule."""

import math

import torch
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.batch import MAX_PREFILLS, SHORT_PREFILL, load_span, locate_tile, max_tiles
from ringlet.backends.triton.core.launch import EAGER_REGISTERS, KernelLaunch
from ringlet.backends.triton.core.strided import Strided
from ringlet.backends.triton.delta import chunked
from ringlet.backends.triton.delta.chunked import CHUNK, Heads, Solved, Spans, States
from ringlet.backends.triton.delta.inputs import Convolution, Gates, Shape, causal_conv1d, convolve_prefill
from ringlet.backends.triton.delta.recurrent import delta_short, delta_step
from ringlet.errors import DeviceError
from ringlet.graph.ops.ssm import CausalConv1d, DeltaRule

HEAD_SIZES = (16, 32, 64, 128)
CONVOLVED_TOKENS = 16
STEP_TILE = 8  # rows of a state
SHORT_VALUES, SHORT_RUN = 4, 32


def step_values(decodes: int) -> int:
    """Return the rows of a state that a program takes. More rows share the cost of convolving q and k."""
    return STEP_TILE if decodes <= 2 else max(32, 4 * next_power_of_2(decodes))


def bind_conv(context: Context, op: CausalConv1d, x: Tensor, rings: Tensor, eps: float = 0.0) -> Convolution:
    facts = map(constexpr, (*op.taps.shape, op.silu))
    taps, bias = map(context.constant, (op.taps, op.bias))
    return Convolution(Strided.of(x), taps, bias, rings, eps, *facts)


def launch_conv(context: Context, conv: Convolution, out: Tensor, *, decodes: bool) -> Launch:
    """Bind the convolution of a step's decodes, or of its prefill chunks."""
    batch, columns = context.batch, math.gcd(out.shape[1], 128)
    spans, tokens = (batch.decodes, 1) if decodes else (batch.prefills, CONVOLVED_TOKENS)
    tiles = batch.bucket.decodes if decodes else max_tiles(batch.bucket.prefill, tokens)
    grid = tiles, out.shape[1] // columns
    return KernelLaunch(causal_conv1d, grid, context.device, conv, spans, out, tokens, columns)


@lowers(CausalConv1d)
def lower_conv(op: CausalConv1d, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    conv, bucket = bind_conv(context, op, inputs[0], context.caches[op.cache][0]), context.batch.bucket
    kinds = (True, bucket.decodes), (False, bucket.prefill)
    return [launch_conv(context, conv, outputs[0], decodes=decodes) for decodes, rows in kinds if rows]


@lowers(DeltaRule)
def lower(op: DeltaRule, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    if op.dim not in HEAD_SIZES:
        raise DeviceError(f"The GPU's delta rule has no kernel for heads of {op.dim}; use --device cpu.")
    store, batch = context.store, context.batch
    (alpha, beta), (out,), caches = map(Strided.of, inputs[1:]), outputs, context.caches[op.cache]
    sizes = (
        op.key_heads,
        op.value_heads,
        op.dim,
        op.channels,
        op.value_heads // op.key_heads if op.grouped else 1,
    )
    shape, states = Shape(*map(constexpr, sizes)), caches[-1]
    conv = bind_conv(context, op.fused_conv, inputs[0], caches[0], op.eps)
    gates = Gates(alpha, beta, store.constant(op.rate), store.constant(op.bias), shape.VALUE_HEADS)
    launches = _bind_prefill(context, op, conv, gates, shape, out) if batch.bucket.prefill else []
    if batch.bucket.decodes:
        values = min(op.dim, step_values(batch.bucket.decodes))
        grid = op.dim // values, op.value_heads, batch.bucket.decodes
        arguments = conv, gates, shape, batch.decodes, states, out, values, min(values, STEP_TILE)
        launches.append(KernelLaunch(delta_step, grid, context.device, *arguments, num_warps=1, num_stages=1))
    return launches


def _bind_prefill(
    context: Context, op: DeltaRule, conv: Convolution, gates: Gates, shape: Shape, out: Tensor
) -> list[Launch]:
    device, table, tokens = context.device, context.batch.prefills, context.batch.bucket.prefill
    channels, keys, pool = op.channels, op.key_heads * op.dim, context.caches[op.cache][-1]
    short = tokens <= SHORT_PREFILL
    qkv, decay, beta, *solved = context.store.scratch(
        ((len(out), channels), torch.float32 if short else torch.float16),
        *[((len(out), op.value_heads), torch.float32)] * 2,
        *chunked.solved_buffers(len(out), op.value_heads, op.dim, op.dim),
    )
    convolved = min(CONVOLVED_TOKENS, next_power_of_2(tokens))
    convolution = KernelLaunch(
        convolve_prefill, (max_tiles(tokens, convolved), channels // op.dim), device,
        conv, gates, shape, table, qkv, decay, beta, convolved, maxnreg=EAGER_REGISTERS if short else None,
    )  # fmt: skip
    if short:
        values, run = min(op.dim, SHORT_VALUES), min(op.dim, SHORT_RUN)
        grid, arguments = (op.dim // values, op.value_heads), (shape, table, qkv, decay, beta, pool, out)
        scan = KernelLaunch(delta_short, grid, device, *arguments, values, run, SHORT_PREFILL, num_warps=1)
        return [convolution, scan]
    q, k, v = map(Strided.of, qkv.tensor_split([keys, 2 * keys], 1))
    sizes = shape.KEY_HEADS, shape.VALUE_HEADS, shape.DIM, shape.DIM
    heads = Heads(q, k, v, decay, beta, *sizes, constexpr(op.grouped))
    spans = Spans(table, load_span, locate_tile, MAX_PREFILLS, max_tiles(tokens, CHUNK.value))
    states = States(pool, pool, constexpr(1), shape.DIM)
    return [convolution, *chunked.bind(device, heads, spans, Solved(*solved), states, out, op.dim**-0.5)]
