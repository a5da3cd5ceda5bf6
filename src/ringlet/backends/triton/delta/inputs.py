"""Computes q, k, v and the gates from the projections. Channels are the heads of q, then k, then v."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringlet.backends.triton.core.batch import Span, load_span, locate_tile
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait, sigmoid
from ringlet.backends.triton.core.strided import Strided, load_row


class Shape(NamedTuple):
    KEY_HEADS: tl.constexpr
    VALUE_HEADS: tl.constexpr
    DIM: tl.constexpr
    CHANNELS: tl.constexpr
    GROUP: tl.constexpr  # Value head `j` reads key head `j // GROUP % KEY_HEADS`.


class Convolution(NamedTuple):
    mixed: Strided
    taps: Any
    bias: Any  # None for no bias
    rings: Any
    eps: Any
    TAPS: tl.constexpr
    CHANNELS: tl.constexpr
    SILU: tl.constexpr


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
    """Load an earlier step's input from the ring if `token` is negative. Otherwise return zero."""
    position = span.past + token
    return tl.load(_ring_entry(conv, span.read_slot, position, channels), (token < 0) & (position >= 0), 0.0)


@triton.jit
def _fresh(conv: Convolution, span: Span, token: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return load_row(conv.mixed, span.row + token, channels, (token >= 0) & (token < span.tokens))


@triton.jit
def load_conv_state(conv: Convolution, span: Span, token: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """Return the earlier steps' part of the convolution, and the taps, last first. Neither needs a wait."""
    taps: tl.tuple = ()
    for back in tl.static_range(conv.TAPS):
        taps += (tl.load(conv.taps + (conv.TAPS - 1 - back) * conv.CHANNELS + channels),)
    x = 0.0 if conv.bias is None else tl.load(conv.bias + channels)
    for back in tl.static_range(1, conv.TAPS):
        x += _kept(conv, span, token - back, channels) * taps[back]
    return x, taps


@triton.jit
def convolve_newest(conv: Convolution, newest: tl.tensor, recalled: tl.tuple) -> tl.tensor:
    """Finish a convolution, of which `recalled` has summed all but the newest input."""
    x, taps = recalled
    x += newest * taps[0]
    return x * sigmoid(x) if conv.SILU else x


@triton.jit
def convolve(
    conv: Convolution, span: Span, token: tl.tensor, channels: tl.tensor, recalled: tl.tuple
) -> tl.tensor:
    x, taps = recalled
    for back in tl.static_range(1, conv.TAPS):
        x += _fresh(conv, span, token - back, channels) * taps[back]
    return convolve_newest(conv, _fresh(conv, span, token, channels), (x, taps))


@triton.jit
def load_kept(conv: Convolution, span: Span, channels: tl.tensor) -> tl.tuple:
    """Return the inputs that stay in the ring after one more token, last first."""
    kept: tl.tuple = ()
    for back in tl.static_range(1, conv.TAPS - 1):
        kept += (_kept(conv, span, -back, channels),)
    return kept


@triton.jit
def store_inputs(conv: Convolution, span: Span, channels: tl.tensor, inputs: tl.tuple) -> None:
    """Store the span's last inputs in its ring, last first. For one token, only an unread entry changes."""
    for back in tl.static_range(1, conv.TAPS):
        position = span.past + span.tokens - back
        tl.store(_ring_entry(conv, span.write_slot, position, channels), inputs[back - 1], position >= 0)


@triton.jit
def store_conv_state(conv: Convolution, span: Span, channels: tl.tensor) -> None:
    inputs: tl.tuple = ()
    for back in tl.static_range(1, conv.TAPS):
        token = span.tokens - back
        inputs += (_fresh(conv, span, token, channels) + _kept(conv, span, token, channels),)
    tl.debug_barrier()  # Every warp must have read the old entries first.
    store_inputs(conv, span, channels, inputs)


@triton.jit
def causal_conv1d(
    conv: Convolution, Spans: tl.tensor, Out: tl.tensor, TOKENS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Run a convolution as a launch of its own. With one token a tile, spans are decodes."""
    pdl_launch_dependents()
    if TOKENS == 1:
        span, first = load_span(Spans, tl.program_id(0)), tl.full([], 0, tl.int32)
    else:
        span, first = locate_tile(Spans, tl.program_id(0), TOKENS)
    pdl_wait()
    if first < span.tokens:
        tokens = first + tl.arange(0, TOKENS)[:, None]
        channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        x = convolve(conv, span, tokens, channels, load_conv_state(conv, span, tokens, channels))
        tl.store(Out + (span.row + tokens).to(tl.int64) * conv.CHANNELS + channels, x, tokens < span.tokens)
        if first == 0:
            store_conv_state(conv, span, channels)


@triton.jit
def unit_length(x: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + eps)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))


@triton.jit
def apply_gates(
    alpha: tl.tensor, beta: tl.tensor, rate: tl.tensor, bias: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the log of the decay, and the write strength beta."""
    return rate * softplus(alpha + bias), sigmoid(beta)


@triton.jit
def convolve_prefill(
    conv: Convolution, gates: Gates, shape: Shape, Prefills: tl.tensor,
    QKV: tl.tensor, Decay: tl.tensor, Beta: tl.tensor, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Convolve one head of q, k or v. Only a chunk's first tile reads the ring, so that tile updates it."""
    head = tl.program_id(1)
    pdl_launch_dependents()
    span, first = locate_tile(Prefills, tl.program_id(0), TOKENS)
    if first >= span.tokens:
        pdl_wait()
    else:
        tokens = first + tl.arange(0, TOKENS)[:, None]
        channels = head * shape.DIM + tl.arange(0, shape.DIM)[None, :]
        recalled = load_conv_state(conv, span, tokens, channels)
        pdl_wait()
        rows, inside = (span.row + tokens).to(tl.int64), tokens < span.tokens
        x = convolve(conv, span, tokens, channels, recalled)
        if head < 2 * shape.KEY_HEADS:
            x = unit_length(x, conv.eps)
        else:
            value_head = head - 2 * shape.KEY_HEADS
            rate, bias = tl.load(gates.rate + value_head), tl.load(gates.bias + value_head)
            alpha = load_row(gates.alpha, rows, value_head, inside)
            decay, beta = apply_gates(alpha, load_row(gates.beta, rows, value_head, inside), rate, bias)
            tl.store(Decay + rows * gates.HEADS + value_head, decay, inside)
            tl.store(Beta + rows * gates.HEADS + value_head, beta, inside)
        tl.store(QKV + rows * shape.CHANNELS + channels, x, inside)
        if first == 0:
            store_conv_state(conv, span, channels)
