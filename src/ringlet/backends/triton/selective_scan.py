"""Mamba-2's selective scan: one token at a time for decodes, and in chunks on the matrix cores for prefill.

In a chunk, rows are tokens and S is the state on entry:

G = cumsum(rate Δ)      Γ[i, j] = exp(G[i] - G[j]) for i >= j      N = Δ X
Y = exp(G) C S + (Γ (C Bᵀ)) N                                      S = exp(G[-1]) S + (exp(G[-1] - G) B)ᵀ N
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.batch import MAX_PREFILLS, SHORT_PREFILL, load_span
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row, store_row
from ringlet.backends.triton.delta.chunked import unit_of
from ringlet.backends.triton.delta.inputs import (
    Convolution,
    convolve,
    load_conv_state,
    softplus,
    store_conv_state,
)
from ringlet.backends.triton.delta.lower import bind_conv, launch_conv
from ringlet.errors import DeviceError
from ringlet.graph.ops.ssm import SelectiveScan

STATE_DIMS = (16, 32, 64, 128, 256)
STEP_VALUES = 8  # columns of x that one program of a decode takes
CHUNK = 64


class Scan(NamedTuple):
    """`SelectiveScan` as a kernel's argument, with all of its tensors but x, B and C."""

    steps: Strided
    z: Strided
    out: Strided
    states: Any  # [slots, WIDTH, STATE_DIM]
    rate: Any
    bias: Any
    skip: Any
    WIDTH: tl.constexpr
    DIM: tl.constexpr
    GROUPS: tl.constexpr
    STATE_DIM: tl.constexpr


@triton.jit
def _channels(scan: Scan, VALUES: tl.constexpr) -> tl.tuple:
    """Return this program's head, its channels of x as a column, and its channels of B and C as rows."""
    first, keys = tl.program_id(0) * VALUES, tl.arange(0, scan.STATE_DIM)[None, :]
    b = scan.WIDTH + first // (scan.WIDTH // scan.GROUPS) * scan.STATE_DIM + keys
    return first // scan.DIM, first + tl.arange(0, VALUES)[:, None], b, b + scan.GROUPS * scan.STATE_DIM


@triton.jit
def _state_entries(scan: Scan, slot: tl.tensor, values: tl.tensor) -> tl.tensor:
    return scan.states + (slot * scan.WIDTH + values) * scan.STATE_DIM + tl.arange(0, scan.STATE_DIM)[None, :]


@triton.jit
def _store_gated(scan: Scan, rows: tl.tensor, values: tl.tensor, y: tl.tensor, inside: tl.tensor) -> None:
    z = load_row(scan.z, rows, values, inside)
    store_row(scan.out, rows, values, y * z * tl.sigmoid(z), inside)


@triton.jit
def selective_scan_step(conv: Convolution, scan: Scan, Decodes: tl.tensor, VALUES: tl.constexpr) -> None:
    """Advance each decoding sequence by one token, with the convolution fused in."""
    row = tl.program_id(1)
    head, values, b_channels, c_channels = _channels(scan, VALUES)
    pdl_launch_dependents()
    span = load_span(Decodes, row)
    state = tl.load(_state_entries(scan, span.read_slot, values), span.past > 0, 0.0)
    pdl_wait()
    if span.tokens > 0:
        x = convolve(conv, span, 0, values, load_conv_state(conv, span, 0, values))
        b = convolve(conv, span, 0, b_channels, load_conv_state(conv, span, 0, b_channels))
        c = convolve(conv, span, 0, c_channels, load_conv_state(conv, span, 0, c_channels))
        step = softplus(load_row(scan.steps, row, head, True) + tl.load(scan.bias + head))
        state = state * tl.exp(tl.load(scan.rate + head) * step) + step * x * b
        y = tl.sum(state * c, 1, keep_dims=True) + tl.load(scan.skip + head) * x
        _store_gated(scan, row, values, y, True)
        tl.store(_state_entries(scan, span.write_slot, values), state)
        store_conv_state(conv, span, values)
        if tl.program_id(0) * VALUES % (scan.WIDTH // scan.GROUPS) == 0:
            store_conv_state(conv, span, b_channels)
            store_conv_state(conv, span, c_channels)


@triton.jit
def selective_scan_chunks(
    mixed: Strided, scan: Scan, Prefills: tl.tensor, VALUES: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """Carry the state across a sequence's chunks, given x, B and C in fp16. S, N and Y are transposed.

    Nothing bounds S, N or C Bᵀ, so each is rounded to fp16 in units of a power of two.
    """
    head, values, b_channels, c_channels = _channels(scan, VALUES)
    pdl_launch_dependents()
    span = load_span(Prefills, tl.program_id(1))
    pdl_wait()
    if span.tokens > 0:
        rate, bias, skip = tl.load(scan.rate + head), tl.load(scan.bias + head), tl.load(scan.skip + head)
        state, i = (
            tl.load(_state_entries(scan, span.read_slot, values), span.past > 0, 0.0),
            tl.arange(0, CHUNK),
        )
        for first in range(0, span.tokens, CHUNK):
            rows, inside = (span.row + first + i).to(tl.int64), first + i < span.tokens
            b = tl.load(mixed.start + rows[:, None] * mixed.STRIDE + b_channels, inside[:, None], 0.0)
            c = tl.load(mixed.start + rows[:, None] * mixed.STRIDE + c_channels, inside[:, None], 0.0)
            x = load_row(mixed, rows[None, :], values, inside[None, :])
            steps = tl.where(inside, softplus(load_row(scan.steps, rows, head, inside) + bias), 0.0)
            g = tl.cumsum(rate * steps, 0)
            last_g = tl.sum(tl.where(i == CHUNK - 1, g, 0.0), 0)
            gamma = tl.exp(tl.where(i[:, None] <= i[None, :], g[None, :] - g[:, None], -float("inf")))
            p, n = gamma * tl.dot(b, tl.trans(c)), x * steps[None, :]
            p_unit, n_unit, state_unit = unit_of(p), unit_of(n), unit_of(state)
            n *= 1 / n_unit
            y = tl.dot((state * (1 / state_unit)).to(tl.float16), tl.trans(c))
            y *= state_unit * tl.exp(g)[None, :]
            y += tl.dot(n.to(tl.float16), (p * (1 / p_unit)).to(tl.float16)) * (n_unit * p_unit)
            added = tl.dot((n * tl.exp(last_g - g)[None, :]).to(tl.float16), b)
            state = state * tl.exp(last_g) + added * n_unit
            _store_gated(scan, rows[None, :], values, y + skip * x, inside[None, :])
        tl.store(_state_entries(scan, span.write_slot, values), state)


@lowers(SelectiveScan)
def lower(op: SelectiveScan, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    if op.dim % 16 or op.state_dim not in STATE_DIMS:
        shape = f"{op.dim} by {op.state_dim}"
        raise DeviceError(f"The GPU has no Mamba-2 kernel for states of {shape}; use --device cpu.")
    (mixed, *gates), caches, batch, device = inputs, context.caches[op.cache], context.batch, context.device
    conv, (decodes, prefill) = bind_conv(context, op.fused_conv, mixed, caches[0]), batch.bucket
    scan = Scan._make([
        *map(Strided.of, (*gates, *outputs)), caches[-1], *map(context.constant, (op.rate, op.bias, op.skip)),
        *map(tl.constexpr, (op.width, op.dim, op.groups, op.state_dim)),
    ])  # fmt: skip
    launches: list[Launch] = []
    if prefill:
        (convolved,) = context.store.scratch((mixed.shape, torch.float16))
        small = prefill <= SHORT_PREFILL or not device.target.matrix_instruction
        values, chunk = (16, 16) if small else (math.gcd(op.dim, 64), CHUNK)
        stages = 2 if device.shared_memory > 150 << 10 else 1
        scanning = KernelLaunch(
            selective_scan_chunks, (op.width // values, min(prefill, MAX_PREFILLS.value)), device,
            Strided.of(convolved), scan, batch.prefills, values, chunk,
            num_warps=8 if values == 64 else 4, num_stages=stages,
        )  # fmt: skip
        launches += [launch_conv(context, conv, convolved, decodes=False), scanning]
    if decodes:
        grid, arguments = (op.width // STEP_VALUES, decodes), (conv, scan, batch.decodes, STEP_VALUES)
        launches.append(KernelLaunch(selective_scan_step, grid, device, *arguments, num_warps=1))
    return launches
