"""The convolution, then the delta rule token by token: a strip of the state stays in the L1 cache."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.errors import DeviceError
from ringlet.ops.batch import SPAN_FIELDS
from ringlet.ops.batch_cpu import read_span
from ringlet.ops.cpu.arithmetic import Rows, copy, sigmoid, sum_of_squares
from ringlet.ops.cpu.forms import FORM, LANES
from ringlet.ops.cpu.kernel import CpuLaunch, jit
from ringlet.ops.cpu.values import Pointer
from ringlet.ops.cpu.vector import add_rows, load, load_rows, spread, store, zeros
from ringlet.ops.delta import GatedDelta
from ringlet.ops.op import Context, Launch

KEYS = FORM.depth  # of a strip, taken at a time


@jit
def convolve_heads(
    task: int, scratch: Pointer, mixed: Rows, out: Rows, taps: Pointer, count: int, rings: Pointer,
    spans: Pointer, dim: int, unit_heads: int, eps: float,
) -> None:  # fmt: skip
    """A task is a head of a sequence. The first `unit_heads`, the queries and keys, get the length 1."""
    channels = out.stride
    sequence, head = divmod(task, channels // dim)
    span, first = read_span(spans, sequence), head * dim
    before, after = (
        rings + span.read_slot * count * channels + first,
        rings + span.write_slot * count * channels + first,
    )
    for token in range(span.tokens):
        y = out.start + (span.row + token) * out.stride + first
        for i in range(0, dim, LANES):
            x = zeros(1)
            for tap in range(max(count - 1 - span.past - token, 0), count):
                earlier = token - (count - 1 - tap)
                source = mixed.start + (span.row + earlier) * mixed.stride + first
                if earlier < 0:
                    source = before + (span.past + earlier) % count * channels
                x += load(source + i) * load(taps + tap * channels + first + i)
            store(y + i, x * sigmoid(x))
        if head < unit_heads:
            shrink = 1 / math.sqrt(sum_of_squares(y, dim) + eps)
            for i in range(0, dim, LANES):
                store(y + i, load(y + i) * shrink)
    for token in range(span.tokens - count, span.tokens if span.tokens else -count):
        place = (span.past + token) % count * channels
        copy(
            mixed.start + (span.row + token) * mixed.stride + first if token >= 0 else before + place,
            after + place,
            dim,
        )


@jit
def open_gates(
    row: int, scratch: Pointer, alpha: Rows, beta: Rows, rate: Pointer, bias: Pointer, g: Rows, b: Rows,
    live: Pointer,
) -> None:  # fmt: skip
    for head in range(g.stride if row < live[0] else 0):
        x = alpha.start[row * alpha.stride + head] + bias[head]
        g.start[row * g.stride + head] = rate[head] * (x if x > 20 else math.log1p(math.exp(x)))
        b.start[row * b.stride + head] = 1 / (1 + math.exp(-beta.start[row * beta.stride + head]))


class Heads(NamedTuple):
    """Value head `j` reads key head `j // grouped % keys`."""

    keys: int
    values: int
    grouped: int
    key_dim: int
    value_dim: int


class States(NamedTuple):
    """`[slots, heads]` states, each cut into strips of 16 values."""

    start: Any
    strip_stride: int
    key_stride: int


@jit
def delta_strips(
    task: int, strip: Pointer, q: Rows, k: Rows, v: Rows, g: Rows, beta: Rows, out: Rows, states: States,
    spans: Pointer, heads: Heads, scale: float,
) -> None:  # fmt: skip
    """A task is a head of a sequence. Lanes are values, so both products with the state add whole vectors."""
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
        for i in range(dim):
            store(
                state + span.write_slot * heads.values * size + i * states.key_stride, load(strip + i * LANES)
            )


def _scan(
    device: Device, tensors: Sequence[Tensor], states: States, spans: Tensor, heads: Heads, scale: float
) -> Launch:
    tasks, arguments = len(spans) // SPAN_FIELDS * heads.values, (*map(Rows.of, tensors), states, spans)
    return CpuLaunch(delta_strips, tasks, device, *arguments, heads, scale, scratch=heads.key_dim * LANES)


def bind(context: Context, op: GatedDelta, inputs: Sequence[Tensor], out: Tensor) -> list[Launch]:
    if op.dim % LANES:
        raise DeviceError(f"The delta rule has no kernel for heads of {op.dim}; choose another model.")
    (mixed, alpha, beta), (rings, states), device = inputs, context.caches[op], context.device
    spans, keys = context.batch.spans, op.key_heads * op.dim
    x, g, b = context.store.scratch(*((like.shape, torch.float32) for like in inputs))
    convolving = Rows.of(mixed), Rows.of(x), op.taps, len(op.taps), rings, spans, op.dim, 2 * op.key_heads
    gating = Rows.of(alpha), Rows.of(beta), op.rate, op.bias, Rows.of(g), Rows.of(b), context.batch.live
    heads = Heads(op.key_heads, op.value_heads, 1, op.dim, op.dim)
    tasks = len(spans) // SPAN_FIELDS * (2 * op.key_heads + op.value_heads)
    tensors = *x.tensor_split([keys, 2 * keys], 1), g, b, out
    return [
        CpuLaunch(open_gates, len(out), device, *gating),
        CpuLaunch(convolve_heads, tasks, device, *convolving, float(op.eps)),
        _scan(device, tensors, States(states, op.dim * LANES, LANES), spans, heads, op.dim**-0.5),
    ]


def bind_sequences(
    device: Device, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, out: Tensor, states: Tensor,
    bounds: Tensor, scale: float,
) -> list[Launch]:  # fmt: skip
    """Over fp32 `[tokens, heads, dim]` whose heads are grouped. It updates states `[key, value]` in place."""
    spans = bounds.new_zeros(len(states), SPAN_FIELDS)
    spans[:, 0], spans[:, 1], spans[:, 2] = bounds[:-1], bounds.diff(), 1  # with a past, a state is read
    spans[:, 4] = spans[:, 5] = torch.arange(len(states), device=spans.device)
    heads = Heads(q.shape[1], v.shape[1], v.shape[1] // q.shape[1], q.shape[2], v.shape[2])
    return [
        _scan(
            device, (q, k, v, g, beta, out), States(states, LANES, v.shape[2]), spans.flatten(), heads, scale
        )
    ]
