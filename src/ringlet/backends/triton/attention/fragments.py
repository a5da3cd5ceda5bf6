"""Loads quantized keys so that each thread dequantizes the very fragment that it feeds to `mma.sync`.

With few queries, an fp16 tile's way through shared memory takes longer than reading its codes. Here the rows
of a load go to the threads in turn, so its indices decide which thread gets which *piece* of four words.
Four lanes share a *run* of four pieces. That changes the columns' order, so the queries change theirs too.
"""

import triton
import triton.language as tl

from ringlet.backends.triton.attention.vectors import Vectors, dequantize, load_scales


@triton.constexpr_function
def run_columns(bits: int) -> int:
    return 64 if bits == 8 else 128


@triton.jit
def load_keys(x: Vectors, first: tl.tensor, count: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Load `count` keys from the index `first` on, as `[DIM, KEYS]`."""
    RUNS: tl.constexpr = x.DIM // run_columns(x.BITS)
    thread = tl.arange(0, RUNS * KEYS * 4)[:, None]  # run, key, lane
    key, piece = thread // 4 % KEYS, thread // (4 * KEYS) * 4 + thread % 4
    at = (key * x.token_stride * RUNS * 4 + piece) * 4 + tl.arange(0, 4)[None, :]
    words = tl.load(x.data + first * RUNS * 16 + at, key < count, 0)
    keys = tl.arange(0, KEYS)[:, None]
    by_key = load_scales(x, first, keys * x.token_stride, keys < count)
    sides: tl.tuple = ()
    for i in tl.static_range(len(by_key)):
        sides += (tl.reshape(tl.permute(tl.reshape(by_key[i], [KEYS, RUNS, 16]), [1, 0, 2]), words.shape),)
    tile = tl.reshape(dequantize(x, words, sides), [RUNS, KEYS, 4, run_columns(x.BITS) // 16, 4])
    return tl.reshape(tl.permute(tile, [0, 3, 2, 4, 1]), [x.DIM, KEYS])


@triton.jit
def order_like_keys(q: tl.tensor, x: Vectors) -> tl.tensor:
    """Put the columns in the order of `load_keys`, in which a run's lanes take turns of four columns."""
    RUN: tl.constexpr = run_columns(x.BITS)
    runs = tl.reshape(q.to(tl.float16), [q.shape[0], x.DIM // RUN, 4, RUN // 16, 4])
    return tl.reshape(tl.permute(runs, [0, 1, 3, 2, 4]), q.shape)
