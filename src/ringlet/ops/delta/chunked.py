"""The delta rule in chunks of 64 tokens, on the matrix cores. Rows are tokens, and S is the state on entry.

G = cumsum(g)      Γ[i, j] = exp(G[i] - G[j]) for i >= j      A = β Γ (K Kᵀ) below the diagonal
T = (I + A)⁻¹      U = T β V      W = T β exp(G) K      P = Γ (Q Kᵀ)           all chunks at once
N = U - W S        O = exp(G) Q S + P N
S = exp(G[-1]) S + (exp(G[-1] - G) K)ᵀ N                                       chunk after chunk
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringlet.ops.batch_gpu import load_span, locate_tile
from ringlet.ops.delta.inputs import Shape
from ringlet.ops.intrinsics import await_previous, release_next

CHUNK_BITS = tl.constexpr(6)
CHUNK = tl.constexpr(64)


class Solved(NamedTuple):
    """Each is `[rows, value heads, ...]`."""

    u: Any
    w: Any
    p: Any
    g: Any


@triton.jit
def invert_unit_lower(a: tl.tensor) -> tl.tensor:
    """(I + a)⁻¹ in fp16 for a strictly lower `a`, by forward substitution on blocks that double in size:

    [[X, 0], [C, Y]]⁻¹ has the corner -Y⁻¹ C X⁻¹, and one product makes every such corner of a size.
    """
    distance = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -a, 0.0)).to(tl.float16)
    for level in tl.static_range(1, CHUNK_BITS):
        corners = tl.where(distance >> level == 1, a, 0.0).to(tl.float16)
        inverse -= tl.dot(tl.dot(inverse, corners).to(tl.float16), inverse).to(tl.float16)
    return inverse


@triton.jit
def _load_head(
    QKV: tl.tensor, shape: Shape, rows: tl.tensor, head: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    at = rows[:, None] * shape.CHANNELS + head * shape.DIM + tl.arange(0, shape.DIM)[None, :]
    return tl.load(QKV + at, inside[:, None], 0.0)


@triton.jit
def solve_chunks(
    QKV: tl.tensor, Decay: tl.tensor, Beta: tl.tensor, shape: Shape, Prefills: tl.tensor, solved: Solved
) -> None:
    head = tl.program_id(1)
    release_next()
    span, first = locate_tile(Prefills, tl.program_id(0), CHUNK)
    await_previous()
    if first < span.tokens:
        i = tl.arange(0, CHUNK)
        rows, inside = (span.row + first + i).to(tl.int64), first + i < span.tokens
        at = rows * shape.VALUE_HEADS + head
        q = _load_head(QKV, shape, rows, head % shape.KEY_HEADS, inside)
        k = _load_head(QKV, shape, rows, shape.KEY_HEADS + head % shape.KEY_HEADS, inside)
        v = _load_head(QKV, shape, rows, 2 * shape.KEY_HEADS + head, inside)
        g, beta = tl.cumsum(tl.load(Decay + at, inside, 0.0), 0), tl.load(Beta + at, inside, 0.0)
        gamma = tl.exp(tl.where(i[:, None] >= i[None, :], g[:, None] - g[None, :], -float("inf")))
        tl.store(solved.g + at, g, inside)
        tl.store(solved.p + at[:, None] * CHUNK + i[None, :], gamma * tl.dot(q, tl.trans(k)), inside[:, None])
        t = invert_unit_lower(
            tl.where(i[:, None] > i[None, :], beta[:, None] * gamma * tl.dot(k, tl.trans(k)), 0.0)
        )
        at = at[:, None] * shape.DIM + tl.arange(0, shape.DIM)[None, :]
        tl.store(solved.u + at, tl.dot((t * beta[None, :]).to(tl.float16), v), inside[:, None])
        tl.store(solved.w + at, tl.dot((t * (beta * tl.exp(g))[None, :]).to(tl.float16), k), inside[:, None])


@triton.jit
def scan_chunks(
    QKV: tl.tensor, solved: Solved, shape: Shape, Prefills: tl.tensor, States: tl.tensor, Out: tl.tensor,
    VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """Works on transposes, so that the state and N are left operands and never leave the registers."""
    head = tl.program_id(1)
    release_next()
    span = load_span(Prefills, tl.program_id(2))
    await_previous()
    if span.tokens > 0:
        i, keys = tl.arange(0, CHUNK), tl.arange(0, shape.DIM)[None, :]
        values = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
        SLOT: tl.constexpr = shape.VALUE_HEADS * shape.DIM * shape.DIM
        ours = States + (head * shape.DIM + values) * shape.DIM + keys
        state = tl.load(ours + span.read_slot * SLOT, span.past > 0, 0.0)
        for first in range(0, span.tokens, CHUNK):
            rows, inside = (span.row + first + i).to(tl.int64), first + i < span.tokens
            at = rows * shape.VALUE_HEADS + head
            q = _load_head(QKV, shape, rows, head % shape.KEY_HEADS, inside)
            k = _load_head(QKV, shape, rows, shape.KEY_HEADS + head % shape.KEY_HEADS, inside)
            w = tl.load(solved.w + at[:, None] * shape.DIM + keys, inside[:, None], 0.0)
            p = tl.load(solved.p + at[:, None] * CHUNK + i[None, :], inside[:, None], 0.0)
            u = tl.load(solved.u + at[None, :] * shape.DIM + values, inside[None, :], 0.0)
            g = tl.load(solved.g + at, inside, 0.0)[None, :]
            last_row = span.row + tl.minimum(first + CHUNK, span.tokens) - 1
            last_g = tl.load(solved.g + last_row * shape.VALUE_HEADS + head)

            s = state.to(tl.float16)
            n = u - tl.dot(s, tl.trans(w))
            out = tl.dot(n.to(tl.float16), tl.trans(p), tl.dot(s, tl.trans(q)) * tl.exp(g))
            state = tl.dot((n * tl.exp(last_g - g)).to(tl.float16), k, state * tl.exp(last_g))
            tl.store(Out + at[None, :] * shape.DIM + values, out * shape.DIM**-0.5, inside[None, :])
        tl.store(ours + span.write_slot * SLOT, state)
