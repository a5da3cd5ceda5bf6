"""One token for each decoding sequence: convolution, gates and the delta rule in one launch."""

import triton
import triton.language as tl

from ringlet.ops.batch_gpu import load_span
from ringlet.ops.delta.inputs import Convolution, Gates, Shape, convolve, load_gates, remember, unit_length
from ringlet.ops.intrinsics import await_previous, release_next


@triton.jit
def delta_step(
    conv: Convolution, gates: Gates, shape: Shape, Decodes: tl.tensor, States: tl.tensor, Out: tl.tensor,
    VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns `VALUES` rows of a head's state. No other kernel of the step writes them."""
    row, head = tl.program_id(2), tl.program_id(1)
    release_next()
    span = load_span(Decodes, row)
    keys = tl.arange(0, shape.DIM)[None, :]
    values = head * shape.DIM + tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
    SLOT: tl.constexpr = shape.VALUE_HEADS * shape.DIM * shape.DIM
    state = tl.load(States + span.read_slot * SLOT + values * shape.DIM + keys, span.past > 0, 0.0)
    await_previous()
    if span.tokens > 0:
        q_channels = head % shape.KEY_HEADS * shape.DIM + keys
        k_channels = q_channels + shape.KEY_HEADS * shape.DIM
        v_channels = values + 2 * shape.KEY_HEADS * shape.DIM
        q, k = convolve(conv, span, 0, q_channels), convolve(conv, span, 0, k_channels)
        v = convolve(conv, span, 0, v_channels)
        decay, beta = load_gates(gates, row, head, True)
        q, k = unit_length(q, conv.eps) * shape.DIM**-0.5, unit_length(k, conv.eps)
        state *= tl.exp(decay)
        state += beta * (v - tl.sum(state * k, 1, keep_dims=True)) * k
        tl.store(Out + row * shape.VALUE_HEADS * shape.DIM + values, tl.sum(state * q, 1, keep_dims=True))
        tl.store(States + span.write_slot * SLOT + values * shape.DIM + keys, state)
        remember(conv, span, v_channels)
        if head < shape.KEY_HEADS and tl.program_id(0) == 0:
            remember(conv, span, q_channels)
            remember(conv, span, k_channels)
