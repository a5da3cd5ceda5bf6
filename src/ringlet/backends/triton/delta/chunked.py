"""The delta rule in chunks of 64 tokens, on the matrix cores. Rows are tokens, and S is the state on entry.

G = cumsum(g)      Γ[i, j] = exp(G[i] - G[j]) for i >= j      A = β Γ (K Kᵀ) below the diagonal
T = (I + A)⁻¹      U = T β V      W = T β exp(G) K      P = Γ (Q Kᵀ)           all chunks at once
N = U - W S        O = exp(G) Q S + P N
S = exp(G[-1]) S + (exp(G[-1] - G) K)ᵀ N                                       chunk after chunk

All of it is linear in V and S together. Where those may leave the range of fp16 they are taken in units of
a power of two, from `Units`: each chunk's own for U, and the largest of a sequence in the scan.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.batch import Span
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.inverse import invert_unit_lower
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided

CHUNK = tl.constexpr(64)
SOLVE_WARPS = 4

Buffer = tuple[tuple[int, ...], torch.dtype]


class Heads(NamedTuple):
    """The inputs: fp16 q and k, and v, as `[rows, heads * dim]`, and the gates as `[rows, value heads]`."""

    q: Strided
    k: Strided
    v: Strided
    decay: Any
    beta: Any
    KEY_HEADS: tl.constexpr
    VALUE_HEADS: tl.constexpr
    KEY_DIM: tl.constexpr
    VALUE_DIM: tl.constexpr
    GROUPED: tl.constexpr  # If true, value heads that share a key head are adjacent; else they are tiled.


class Solved(NamedTuple):
    """U, W, P and G of the module's equations, each `[rows, value heads, ...]`."""

    u: Any
    w: Any
    p: Any
    g: Any


class States(NamedTuple):
    """The states, fp32 `[slots, value heads, ...]` or None, and their strides along keys and values."""

    before: Any
    after: Any
    KEY_STEP: tl.constexpr
    VALUE_STEP: tl.constexpr


@triton.jit
def unit_of(x: tl.tensor) -> tl.tensor:
    """Return the power of two that divides the peak of `x` to between 64 and 128, leaving sums headroom."""
    exponent = tl.max(tl.abs(x)).to(tl.int32, bitcast=True) & 0x7F800000
    return tl.maximum(exponent.to(tl.float32, bitcast=True) / 64, 2.0**-100)


@triton.jit
def _load_head(
    x: Strided, rows: tl.tensor, head: tl.tensor, inside: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    at = rows[:, None] * x.STRIDE + head * DIM + tl.arange(0, DIM)[None, :]
    return tl.load(x.start + at, inside[:, None], 0.0)


@triton.jit
def _load_keys(
    heads: Heads, rows: tl.tensor, head: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Load the q and k that a value head reads."""
    ours = head // (heads.VALUE_HEADS // heads.KEY_HEADS) if heads.GROUPED else head % heads.KEY_HEADS
    q = _load_head(heads.q, rows, ours, inside, heads.KEY_DIM)
    return q, _load_head(heads.k, rows, ours, inside, heads.KEY_DIM)


@triton.jit
def solve_chunks(
    heads: Heads, sequences: tl.tensor, LOCATE_TILE: tl.constexpr, solved: Solved, Units: tl.tensor
) -> None:
    """Compute `Solved` for a chunk and head. `LOCATE_TILE` reads `sequences`, a step's or a caller's."""
    head = tl.program_id(1)
    pdl_launch_dependents()
    span, first = LOCATE_TILE(sequences, tl.program_id(0), CHUNK)
    pdl_wait()
    if first < span.tokens:
        i = tl.arange(0, CHUNK)
        rows, inside = (span.row + first + i).to(tl.int64), first + i < span.tokens
        at = rows * heads.VALUE_HEADS + head
        q, k = _load_keys(heads, rows, head, inside)
        v = _load_head(heads.v, rows, head, inside, heads.VALUE_DIM)
        if Units is not None:
            unit = unit_of(v.to(tl.float32))
            tl.store(Units + (span.row + first).to(tl.int64) * heads.VALUE_HEADS + head, unit)
            v = (v.to(tl.float32) * (1 / unit)).to(tl.float16)
        g = tl.cumsum(tl.load(heads.decay + at, inside, 0.0).to(tl.float32), 0)
        beta = tl.load(heads.beta + at, inside, 0.0).to(tl.float32)
        gamma = tl.exp(tl.where(i[:, None] >= i[None, :], g[:, None] - g[None, :], -float("inf")))
        tl.store(solved.g + at, g, inside)
        at, inside = at[:, None], inside[:, None]
        tl.store(solved.p + at * CHUNK + i[None, :], gamma * tl.dot(q, tl.trans(k)), inside)
        a = tl.where(i[:, None] > i[None, :], beta[:, None] * gamma * tl.dot(k, tl.trans(k)), 0.0)
        t = invert_unit_lower(a, tl.float16)
        u = tl.dot((t * beta[None, :]).to(tl.float16), v)
        tl.store(solved.u + at * heads.VALUE_DIM + tl.arange(0, heads.VALUE_DIM)[None, :], u, inside)
        w = tl.dot((t * (beta * tl.exp(g))[None, :]).to(tl.float16), k)
        tl.store(solved.w + at * heads.KEY_DIM + tl.arange(0, heads.KEY_DIM)[None, :], w, inside)


@triton.jit
def _largest_unit(Units: tl.tensor, span: Span, head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    units = tl.zeros([CHUNK], tl.float32)
    for first in range(0, span.tokens, CHUNK * CHUNK):
        starts = first + tl.arange(0, CHUNK) * CHUNK
        at = (span.row + starts).to(tl.int64) * HEADS + head
        units = tl.maximum(units, tl.load(Units + at, starts < span.tokens, 0.0))
    return tl.max(units)


@triton.jit
def scan_chunks(
    heads: Heads, sequences: tl.tensor, LOAD_SPAN: tl.constexpr, solved: Solved, Units: tl.tensor,
    states: States, Out: tl.tensor, scale: tl.tensor, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """Carry the state across a sequence's chunks. Transposed, S and N are left operands, in registers."""
    PARTS: tl.constexpr = heads.VALUE_DIM // VALUES
    AREA: tl.constexpr = heads.KEY_DIM * heads.VALUE_DIM
    part, head = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS % heads.VALUE_HEADS
    pdl_launch_dependents()
    span = LOAD_SPAN(sequences, tl.program_id(0) // (PARTS * heads.VALUE_HEADS))
    pdl_wait()
    if span.tokens + span.past > 0:
        i, keys = tl.arange(0, CHUNK), tl.arange(0, heads.KEY_DIM)[None, :]
        values = part * VALUES + tl.arange(0, VALUES)[:, None]
        ours = head * AREA + values * states.VALUE_STEP + keys * states.KEY_STEP
        state = tl.zeros(ours.shape, tl.float32)
        if states.before is not None:
            Before = states.before + span.read_slot * heads.VALUE_HEADS * AREA
            state = tl.load(Before + ours, span.past > 0, 0.0)
        if Units is not None:
            unit = tl.maximum(_largest_unit(Units, span, head, heads.VALUE_HEADS), unit_of(state))
            state, scale = state / unit, scale * unit
        for first in range(0, span.tokens, CHUNK):
            rows, inside = (span.row + first + i).to(tl.int64), first + i < span.tokens
            at = rows * heads.VALUE_HEADS + head
            q, k = _load_keys(heads, rows, head, inside)
            w = tl.load(solved.w + at[:, None] * heads.KEY_DIM + keys, inside[:, None], 0.0)
            p = tl.load(solved.p + at[:, None] * CHUNK + i[None, :], inside[:, None], 0.0)
            u = tl.load(solved.u + at[None, :] * heads.VALUE_DIM + values, inside[None, :], 0.0)
            g = tl.load(solved.g + at, inside, 0.0)[None, :]
            last_row = (span.row + tl.minimum(first + CHUNK, span.tokens) - 1).to(tl.int64)
            last_g = tl.load(solved.g + last_row * heads.VALUE_HEADS + head)
            if Units is not None:
                u *= tl.load(Units + (span.row + first).to(tl.int64) * heads.VALUE_HEADS + head) / unit

            s = state.to(tl.float16)
            n = u - tl.dot(s, tl.trans(w))
            out = tl.dot(n.to(tl.float16), tl.trans(p), tl.dot(s, tl.trans(q)) * tl.exp(g))
            state = tl.dot((n * tl.exp(last_g - g)).to(tl.float16), k, state * tl.exp(last_g))
            tl.store(Out + at[None, :] * heads.VALUE_DIM + values, out * scale, inside[None, :])
        if Units is not None:
            state *= unit
        if states.after is not None:
            tl.store(states.after + span.write_slot * heads.VALUE_HEADS * AREA + ours, state)


class ScanTile(NamedTuple):
    values: int
    warps: int
    stages: int


def scan_tile(key_dim: int, value_dim: int, device: Device) -> ScanTile:
    """Choose the scan's tile. Three pipeline stages hold three chunks of q, k, w and p in shared memory."""
    roomy = device.shared_memory > 200 << 10 and key_dim <= 128
    return ScanTile(min(value_dim, 64), 4, 3 if roomy else 1)


def solved_buffers(rows: int, heads: int, key_dim: int, value_dim: int) -> list[Buffer]:
    """Return the shape and type of each field of `Solved`."""
    widths = value_dim, key_dim, CHUNK.value
    halves: list[Buffer] = [((rows, heads, width), torch.float16) for width in widths]
    return [*halves, ((rows, heads), torch.float32)]


class Spans(NamedTuple):
    """A table of sequences, the two kernel functions that read it, and upper bounds for the grids."""

    table: Any
    load_span: Any
    locate_tile: Any
    max_sequences: int
    max_tiles: int


def bind(
    device: Device, heads: Heads, spans: Spans, solved: Solved, states: States, out: Tensor, scale: float,
    units: Tensor | None = None,
) -> list[Launch]:  # fmt: skip
    """Bind the solve and the scan. `units` is scratch shaped like `solved.g`; without it, v must be fp16."""
    count, key_dim, value_dim = heads.VALUE_HEADS.value, heads.KEY_DIM.value, heads.VALUE_DIM.value
    tile = scan_tile(key_dim, value_dim, device)
    return [
        KernelLaunch(
            solve_chunks, (spans.max_tiles, count), device,
            heads, spans.table, spans.locate_tile, solved, units, num_warps=SOLVE_WARPS,
        ),
        KernelLaunch(
            scan_chunks, (spans.max_sequences * count * value_dim // tile.values,), device,
            heads, spans.table, spans.load_span, solved, units, states, out, scale, tile.values,
            num_warps=tile.warps, num_stages=tile.stages,
        ),
    ]  # fmt: skip
