"""From the projections to q, k, v and the gates. Channels are the heads of q, then k, then v."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringlet.ops.batch_gpu import Span, locate_tile
from ringlet.ops.intrinsics import await_previous, release_next
from ringlet.ops.strided import Strided, load_row


class Shape(NamedTuple):
    KEY_HEADS: tl.constexpr
    VALUE_HEADS: tl.constexpr
    DIM: tl.constexpr
    CHANNELS: tl.constexpr


class Convolution(NamedTuple):
    mixed: Strided
    taps: Any
    rings: Any
    eps: Any
    TAPS: tl.constexpr
    CHANNELS: tl.constexpr


class Gates(NamedTuple):
    alpha: Strided
    beta: Strided
    rate: Any
    bias: Any
    HEADS: tl.constexpr


@triton.jit
def _ring_entry(conv: Convolution, slot: tl.tensor, position: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return conv.rings + (slot * conv.TAPS + position % conv.TAPS) * conv.CHANNELS + channels


@triton.jit
def _kept(conv: Convolution, span: Span, token: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """The input of a negative token, which is one of an earlier step. Else zero."""
    position = span.past + token
    return tl.load(_ring_entry(conv, span.read_slot, position, channels), (token < 0) & (position >= 0), 0.0)


@triton.jit
def _fresh(conv: Convolution, span: Span, token: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return load_row(conv.mixed, span.row + token, channels, (token >= 0) & (token < span.tokens))


@triton.jit
def recall(conv: Convolution, span: Span, token: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """What no kernel of the step writes: the earlier steps' part of the sum, and the taps, last first."""
    taps: tl.tuple = ()
    for back in tl.static_range(conv.TAPS):
        taps += (tl.load(conv.taps + (conv.TAPS - 1 - back) * conv.CHANNELS + channels),)
    x = 0.0
    for back in tl.static_range(1, conv.TAPS):
        x += _kept(conv, span, token - back, channels) * taps[back]
    return x, taps


@triton.jit
def convolve(
    conv: Convolution, span: Span, token: tl.tensor, channels: tl.tensor, recalled: tl.tuple
) -> tl.tensor:
    x, taps = recalled
    for back in tl.static_range(conv.TAPS):
        x += _fresh(conv, span, token - back, channels) * taps[back]
    return x * tl.sigmoid(x)


@triton.jit
def remember(conv: Convolution, span: Span, channels: tl.tensor) -> None:
    """Leaves the span's last inputs in its ring. After one token only an entry that nobody reads changes."""
    inputs: tl.tuple = ()
    for back in tl.static_range(1, conv.TAPS):
        token = span.tokens - back
        inputs += (_fresh(conv, span, token, channels) + _kept(conv, span, token, channels),)
    tl.debug_barrier()  # every warp has read the old entries
    for back in tl.static_range(1, conv.TAPS):
        position = span.past + span.tokens - back
        tl.store(_ring_entry(conv, span.write_slot, position, channels), inputs[back - 1], position >= 0)


@triton.jit
def unit_length(x: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + eps)


@triton.jit
def load_gates(
    gates: Gates, row: tl.tensor, head: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The log of the decay, and the strength of the write."""
    x = load_row(gates.alpha, row, head, inside) + tl.load(gates.bias + head)
    softplus = tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))
    return tl.load(gates.rate + head) * softplus, tl.sigmoid(load_row(gates.beta, row, head, inside))


@triton.jit
def convolve_prefill(
    conv: Convolution, gates: Gates, shape: Shape, Prefills: tl.tensor,
    QKV: tl.tensor, Decay: tl.tensor, Beta: tl.tensor, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of q, k or v. Only a chunk's first tile reads the ring, so it writes it."""
    head = tl.program_id(1)
    release_next()
    span, first = locate_tile(Prefills, tl.program_id(0), TOKENS)
    if first >= span.tokens:
        await_previous()
    else:
        tokens = first + tl.arange(0, TOKENS)[:, None]
        channels = head * shape.DIM + tl.arange(0, shape.DIM)[None, :]
        recalled = recall(conv, span, tokens, channels)
        await_previous()
        rows, inside = (span.row + tokens).to(tl.int64), tokens < span.tokens
        x = convolve(conv, span, tokens, channels, recalled)
        if head < 2 * shape.KEY_HEADS:
            x = unit_length(x, conv.eps)
        else:
            value_head = head - 2 * shape.KEY_HEADS
            decay, beta = load_gates(gates, rows, value_head, inside)
            tl.store(Decay + rows * gates.HEADS + value_head, decay, inside)
            tl.store(Beta + rows * gates.HEADS + value_head, beta, inside)
        tl.store(QKV + rows * shape.CHANNELS + channels, x, inside)
        if first == 0:
            remember(conv, span, channels)
