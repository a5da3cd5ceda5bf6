"""Mamba-2's selective scan, token by token on strips of the state that stay in L1."""

import math
from typing import Any, NamedTuple

from ringlet.backends.base import Launch
from ringlet.backends.base.batch import SPAN_FIELDS
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows, copy, fill, sigmoid
from ringlet.backends.cpu.core.batch import read_span
from ringlet.backends.cpu.core.context import Arrays, Context
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import add_rows, load, load_rows, spread, store, zeros
from ringlet.backends.cpu.delta import KEYS, bind_conv
from ringlet.errors import DeviceError
from ringlet.graph.ops.ssm import SelectiveScan


class Heads(NamedTuple):
    """`SelectiveScan` as a kernel's argument."""

    number: int
    groups: int
    dim: int
    state_dim: int
    rate: Any
    bias: Any
    skip: Any


@jit
def scan_strips(
    task: int, scratch: Pointer, mixed: Rows, steps: Rows, z: Rows, out: Rows, states: Pointer,
    spans: Pointer, heads: Heads,
) -> None:  # fmt: skip
    """Run one head of one sequence. A strip of its state is `[state_dim, 16 columns of x]`."""
    sequence, head = divmod(task, heads.number)
    span, dim, width = read_span(spans, sequence), heads.state_dim, heads.number * heads.dim
    b_column = width + head // (heads.number // heads.groups) * dim
    for column in range(head * heads.dim, (head + 1) * heads.dim if span.tokens else 0, LANES):
        strip = states + (span.write_slot * width + column) * dim
        if not span.past:
            fill(strip, dim * LANES, 0.0)
        elif span.read_slot != span.write_slot:
            copy(states + (span.read_slot * width + column) * dim, strip, dim * LANES)
        for row in range(span.row, span.row + span.tokens):
            step = steps.start[row * steps.stride + head] + heads.bias[head]
            step = step if step > 20 else math.log1p(math.exp(step))
            x, b = (
                load(mixed.start + row * mixed.stride + column),
                mixed.start + row * mixed.stride + b_column,
            )
            decay, added, read = math.exp(heads.rate[head] * step), x * step, zeros(KEYS)
            for i in range(0, dim, KEYS):
                updated = load_rows(strip + i * LANES, LANES, KEYS) * decay + added * spread(b + i, 1, KEYS)
                store(strip + i * LANES, updated)
                read += updated * spread(b + heads.groups * dim + i, 1, KEYS)
            gate, y = load(z.start + row * z.stride + column), add_rows(read) + x * heads.skip[head]
            store(out.start + row * out.stride + column, y * gate * sigmoid(gate))


@lowers(SelectiveScan)
def lower(op: SelectiveScan, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    if op.dim % LANES or op.state_dim % LANES:
        shape = f"{op.dim} by {op.state_dim}"
        raise DeviceError(f"The CPU has no Mamba-2 kernel for states of {shape}; choose another model.")
    (mixed, steps, z), (out,), caches, spans = inputs, outputs, context.caches[op.cache], context.batch.spans
    (convolved,) = context.store.scratch(mixed.shape)
    heads = Heads(
        op.heads, op.groups, op.dim, op.state_dim, *map(context.constant, (op.rate, op.bias, op.skip))
    )
    arguments = *map(Rows.of, (convolved, steps, z, out)), caches[-1], spans, heads
    return [
        bind_conv(context, op.fused_conv, mixed, convolved, caches[0], math.gcd(op.channels, 128)),
        CpuLaunch(scan_strips, len(spans) // SPAN_FIELDS * op.heads, context.device, *arguments),
    ]
