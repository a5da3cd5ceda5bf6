"""The delta rule token by token. A program owns `VALUES` rows of a head's state, which no other writes."""

import triton
import triton.language as tl

from ringlet.backends.triton.core.batch import count_tiles, load_span
from ringlet.backends.triton.core.intrinsics import end_basic_block, pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.strided import load_row
from ringlet.backends.triton.delta import inputs
from ringlet.backends.triton.delta.inputs import Convolution, Gates, Shape


@triton.jit
def _along_keys(x: tl.tensor) -> tl.tensor:
    for axis in tl.static_range(1, len(x.shape)):
        x = tl.sum(x, axis, keep_dims=True)
    return x


@triton.jit
def _advance(state: tl.tensor, k: tl.tensor, v: tl.tensor, decay: tl.tensor, beta: tl.tensor) -> tl.tensor:
    state *= tl.exp(decay)
    return state + beta * (v - _along_keys(state * k)) * k


@triton.jit
def delta_step(
    conv: Convolution, gates: Gates, shape: Shape, Decodes: tl.tensor, States: tl.tensor, Out: tl.tensor,
    VALUES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Advance each decoding sequence by one token, with the convolution and the gates fused in.

    The state's rows pass in tiles, each loaded one iteration ahead. The values and the outputs lie along the
    keys' axis, so that they load and store as vectors, and reach their rows inside the sums.
    """
    row, head = tl.program_id(2), tl.program_id(1)
    pdl_launch_dependents()
    span = load_span(Decodes, row)
    keys, rows = tl.arange(0, shape.DIM)[None, :], tl.arange(0, TILE)[:, None]
    first = head * shape.DIM + tl.program_id(0) * VALUES
    SLOT: tl.constexpr = shape.VALUE_HEADS * shape.DIM * shape.DIM
    own = (first + rows) * shape.DIM + keys
    Old, New = States + span.read_slot * SLOT + own, States + span.write_slot * SLOT + own
    coming = tl.load(Old, span.past > 0, 0.0, eviction_policy="evict_first")
    q_channels = head // shape.GROUP % shape.KEY_HEADS * shape.DIM + keys
    k_channels = q_channels + shape.KEY_HEADS * shape.DIM
    v_channels = 2 * shape.KEY_HEADS * shape.DIM + first + keys % VALUES
    q_before = inputs.load_conv_state(conv, span, 0, q_channels)
    k_before = inputs.load_conv_state(conv, span, 0, k_channels)
    v_before = inputs.load_conv_state(conv, span, 0, v_channels)
    rate, bias = tl.load(gates.rate + head), tl.load(gates.bias + head)
    # The programs share the ring's update, since there are at most three channels for each value.
    mine = first + tl.arange(0, VALUES)[None, :]
    share = mine + tl.arange(0, 4)[:, None] * (shape.VALUE_HEADS * shape.DIM)
    share = tl.where(share < conv.CHANNELS, share, mine)
    kept = inputs.load_kept(conv, span, share)
    pdl_wait()
    if span.tokens > 0:
        q, k = load_row(conv.mixed, row, q_channels, True), load_row(conv.mixed, row, k_channels, True)
        v, newest = load_row(conv.mixed, row, v_channels, True), load_row(conv.mixed, row, share, True)
        alpha, beta = load_row(gates.alpha, row, head, True), load_row(gates.beta, row, head, True)
        end_basic_block()
        q, k = inputs.convolve_newest(conv, q, q_before), inputs.convolve_newest(conv, k, k_before)
        v = inputs.convolve_newest(conv, v, v_before)
        decay, beta = inputs.apply_gates(alpha, beta, rate, bias)
        inputs.store_inputs(conv, span, share, (newest,) + kept)  # noqa: RUF005
        q, k = inputs.unit_length(q, conv.eps) * shape.DIM**-0.5, inputs.unit_length(k, conv.eps)
        out, overlap = tl.zeros(q.shape, tl.float32), tl.sum(q * k, 1, keep_dims=True)
        for start in range(0, VALUES, TILE):
            state, is_own = coming * tl.exp(decay), start + rows == keys
            if TILE < VALUES:
                wanted = (span.past > 0) & (start + TILE < VALUES)
                coming = tl.load(Old + (start + TILE) * shape.DIM, wanted, 0.0, eviction_policy="evict_first")
            step = beta * _along_keys(tl.where(is_own, v, 0.0) - state * k)
            tl.store(New + start * shape.DIM, state + step * k, eviction_policy="evict_first")
            out += tl.sum(tl.where(is_own, _along_keys(state * q) + step * overlap, 0.0), 0, keep_dims=True)
        tl.store(Out + row * shape.VALUE_HEADS * shape.DIM + first + keys, out, keys < VALUES)


@triton.jit
def _load_token(
    shape: Shape, QKV: tl.tensor, Decay: tl.tensor, Beta: tl.tensor, row: tl.tensor, keys: tl.tensor,
    values: tl.tensor,
) -> tl.tuple:  # fmt: skip
    head, KEYS = tl.program_id(1), shape.KEY_HEADS * shape.DIM
    Q = QKV + row * shape.CHANNELS + head // shape.GROUP % shape.KEY_HEADS * shape.DIM + keys
    v, gate = tl.load(QKV + row * shape.CHANNELS + 2 * KEYS + values), row * shape.VALUE_HEADS + head
    return tl.load(Q), tl.load(Q + KEYS), v, tl.load(Decay + gate), tl.load(Beta + gate)


@triton.jit
def delta_short(
    shape: Shape, Prefills: tl.tensor, QKV: tl.tensor, Decay: tl.tensor, Beta: tl.tensor, States: tl.tensor,
    Out: tl.tensor, VALUES: tl.constexpr, RUN: tl.constexpr, LONGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Run short prefill chunks in turn, after `convolve_prefill`, loading each token one iteration ahead.

    Keys are cut into runs, so that few threads share a row of the state, and its sums take few shuffles.
    """
    SLOT: tl.constexpr = shape.VALUE_HEADS * shape.DIM * shape.DIM
    values = tl.program_id(1) * shape.DIM + tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None, None]
    keys = tl.arange(0, shape.DIM // RUN)[None, :, None] * RUN + tl.arange(0, RUN)[None, None, :]
    keys, own = tl.broadcast(keys, values * shape.DIM + keys)
    pdl_launch_dependents()
    chunks, span = count_tiles(Prefills, LONGEST), load_span(Prefills, 0)
    state = tl.load(States + span.read_slot * SLOT + own, span.past > 0, 0.0)
    pdl_wait()
    for index in range(chunks):
        if index > 0:
            span = load_span(Prefills, index)
            state = tl.load(States + span.read_slot * SLOT + own, span.past > 0, 0.0)
        coming = _load_token(shape, QKV, Decay, Beta, span.row, keys, values)
        last = span.row + span.tokens - 1
        for row in range(span.row, last + 1):
            q, k, v, decay, beta = coming
            coming = _load_token(shape, QKV, Decay, Beta, tl.minimum(row + 1, last), keys, values)
            state = _advance(state, k, v, decay, beta)
            read = _along_keys(state * q) * shape.DIM**-0.5
            tl.store(Out + row * shape.VALUE_HEADS * shape.DIM + values, read)
        tl.store(States + span.write_slot * SLOT + own, state)
