"""The causal convolution, and the delta rule token by token on strips of the state that stay in L1."""

import math
from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.base.batch import SPAN_FIELDS
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows, copy, sigmoid, sum_of_squares
from ringlet.backends.cpu.core.batch import read_span
from ringlet.backends.cpu.core.context import Arrays, Context, Device
from ringlet.backends.cpu.core.isa import ISA, LANES
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import add_rows, load, load_rows, spread, store, zeros
from ringlet.errors import DeviceError
from ringlet.graph.ops.ssm import CausalConv1d, DeltaRule

KEYS = ISA.depth  # key rows of a strip that are taken at a time


@jit
def convolve_heads(
    task: int, scratch: Pointer, mixed: Rows, out: Rows, taps: Pointer, count: int, rings: Pointer,
    spans: Pointer, dim: int, silu: bool, has_bias: bool, bias: Pointer, unit_heads: int, eps: float,
) -> None:  # fmt: skip
    """Convolve one head of one sequence. The first `unit_heads` heads, q and k, are scaled to unit length."""
    channels = out.stride
    sequence, head = divmod(task, channels // dim)
    span, first = read_span(spans, sequence), head * dim
    before = rings + span.read_slot * count * channels + first
    after = rings + span.write_slot * count * channels + first
    for token in range(span.tokens):
        y = out.start + (span.row + token) * out.stride + first
        for i in range(0, dim, LANES):
            x = load(bias + first + i) if has_bias else zeros(1)
            for tap in range(max(count - 1 - span.past - token, 0), count):
                earlier = token - (count - 1 - tap)
                source = mixed.start + (span.row + earlier) * mixed.stride + first
                if earlier < 0:
                    source = before + (span.past + earlier) % count * channels
                x += load(source + i) * load(taps + tap * channels + first + i)
            store(y + i, x * sigmoid(x) if silu else x)
        if head < unit_heads:
            shrink = 1 / math.sqrt(sum_of_squares(y, dim) + eps)
            for i in range(0, dim, LANES):
                store(y + i, load(y + i) * shrink)
    for token in range(span.tokens - count, span.tokens if span.tokens and count > 1 else -count):
        place = (span.past + token) % count * channels
        fresh = mixed.start + (span.row + token) * mixed.stride + first
        copy(fresh if token >= 0 else before + place, after + place, dim)


@jit
def compute_gates(
    row: int, scratch: Pointer, alpha: Rows, beta: Rows, rate: Pointer, bias: Pointer, g: Rows, b: Rows,
    live: Pointer,
) -> None:  # fmt: skip
    for head in range(g.stride if row < live[0] else 0):
        x = alpha.start[row * alpha.stride + head] + bias[head]
        g.start[row * g.stride + head] = rate[head] * (x if x > 20 else math.log1p(math.exp(x)))
        b.start[row * b.stride + head] = 1 / (1 + math.exp(-beta.start[row * beta.stride + head]))


class Heads(NamedTuple):
    """The counts and sizes of the heads. Value head `j` reads key head `j // grouped % keys`."""

    keys: int
    values: int
    grouped: int
    key_dim: int
    value_dim: int


class States(NamedTuple):
    """The recurrent states, `[slots, heads]` matrices that are each cut into strips of 16 values."""

    start: Any
    strip_stride: int
    key_stride: int


@jit
def delta_strips(
    task: int, strip: Pointer, q: Rows, k: Rows, v: Rows, g: Rows, beta: Rows, out: Rows, states: States,
    spans: Pointer, heads: Heads, scale: float,
) -> None:  # fmt: skip
    """Run one head of one sequence. Lanes are values, so both products with the state add whole vectors."""
    sequence, head = divmod(task, heads.values)
    span, dim, size = read_span(spans, sequence), heads.key_dim, heads.key_dim * heads.value_dim
    key_column = head // heads.grouped % heads.keys * dim
    for first in range(0, heads.value_dim if span.tokens else 0, LANES):
        state = states.start + head * size + first // LANES * states.strip_stride
        for i in range(dim):
            kept = state + span.read_slot * heads.values * size + i * states.key_stride
            store(strip + i * LANES, load(kept) if span.past else zeros(1))
        for row in range(span.row, span.row + span.tokens):
            query, key = q.start + row * q.stride + key_column, k.start + row * k.stride + key_column
            decay, column = math.exp(g.start[row * g.stride + head]), head * heads.value_dim + first
            known = zeros(KEYS)
            for i in range(0, dim, KEYS):
                known += load_rows(strip + i * LANES, LANES, KEYS) * spread(key + i, 1, KEYS)
            error = load(v.start + row * v.stride + column) - add_rows(known) * decay
            error *= beta.start[row * beta.stride + head]
            read = zeros(KEYS)
            for i in range(0, dim, KEYS):
                updated = load_rows(strip + i * LANES, LANES, KEYS) * decay + error * spread(key + i, 1, KEYS)
                store(strip + i * LANES, updated)
                read += updated * spread(query + i, 1, KEYS)
            store(out.start + row * out.stride + column, add_rows(read) * scale)
        written = state + span.write_slot * heads.values * size
        for i in range(dim):
            store(written + i * states.key_stride, load(strip + i * LANES))


def _scan(
    device: Device, tensors: Arrays, states: States, spans: np.ndarray, heads: Heads, scale: float
) -> Launch:
    tasks, arguments = len(spans) // SPAN_FIELDS * heads.values, (*map(Rows.of, tensors), states, spans)
    return CpuLaunch(delta_strips, tasks, device, *arguments, heads, scale, scratch=heads.key_dim * LANES)


def bind_conv(
    context: Context, op: CausalConv1d, x: np.ndarray, out: np.ndarray, rings: np.ndarray, dim: int,
    unit_heads: int = 0, eps: float = 0.0,
) -> Launch:  # fmt: skip
    if dim % LANES:
        raise DeviceError(f"The CPU has no recurrent kernel for heads of {dim}; choose another model.")
    spans, taps = context.batch.spans, context.constant(op.taps)
    tasks = len(spans) // SPAN_FIELDS * (op.taps.shape[1] // dim)
    convolution = Rows.of(x), Rows.of(out), taps, len(op.taps), rings, spans, dim, op.silu
    bias = (False, taps) if op.bias is None else (True, context.constant(op.bias))
    return CpuLaunch(convolve_heads, tasks, context.device, *convolution, *bias, unit_heads, float(eps))


@lowers(CausalConv1d)
def lower_conv(op: CausalConv1d, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    rings, dim = context.caches[op.cache][0], math.gcd(op.taps.shape[1], 128)
    return [bind_conv(context, op, inputs[0], outputs[0], rings, dim)]


@lowers(DeltaRule)
def lower(op: DeltaRule, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    (mixed, alpha, beta), (out,), caches, device = inputs, outputs, context.caches[op.cache], context.device
    spans, keys, states = context.batch.spans, op.key_heads * op.dim, caches[-1]
    x, g, b = context.store.scratch(*(like.shape for like in inputs))
    gates = context.constant(op.rate), context.constant(op.bias)
    gating = Rows.of(alpha), Rows.of(beta), *gates, Rows.of(g), Rows.of(b), context.batch.live
    grouped = op.value_heads // op.key_heads if op.grouped else 1
    heads = Heads(op.key_heads, op.value_heads, grouped, op.dim, op.dim)
    tensors = *np.split(x, [keys, 2 * keys], 1), g, b, out
    return [
        CpuLaunch(compute_gates, len(out), device, *gating),
        bind_conv(context, op.fused_conv, mixed, x, caches[0], op.dim, 2 * op.key_heads, op.eps),
        _scan(device, tensors, States(states, op.dim * LANES, LANES), spans, heads, op.dim**-0.5),
    ]


def bind_sequences(
    device: Device, tensors: Arrays, states: np.ndarray, bounds: np.ndarray, scale: float
) -> list[Launch]:
    """Bind the scan over q, k, v, g, beta and the output, fp32 `[tokens, heads, dim]` with heads grouped.

    It updates `[key, value]` states.
    """
    q, _, v, *_ = tensors
    spans = np.zeros((len(states), SPAN_FIELDS), np.int32)
    spans[:, 0], spans[:, 1], spans[:, 2] = bounds[:-1], np.diff(bounds), 1  # With past=1, states are read.
    spans[:, 4] = spans[:, 5] = np.arange(len(states))
    heads = Heads(q.shape[1], v.shape[1], v.shape[1] // q.shape[1], q.shape[2], v.shape[2])
    return [_scan(device, tensors, States(states, LANES, v.shape[2]), spans.ravel(), heads, scale)]
