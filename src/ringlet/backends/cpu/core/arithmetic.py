"""Arithmetic on tiles, and on runs of floats in a thread's scratch, which is padded to whole vectors."""

from typing import Any, NamedTuple, Self

import numpy as np

from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import inline, jit
from ringlet.backends.cpu.core.values import Pointer, Tile
from ringlet.backends.cpu.core.vector import (
    lanes,
    load,
    load_some,
    reinterpret,
    store,
    store_some,
    swap,
    total,
    where,
    zeros,
)

ROUNDER = 1.5 * 2**23  # Adding this rounds a float to an integer, which lands in its lowest bits.


class Rows(NamedTuple):
    start: Any  # an array here, a pointer in the kernel
    stride: int

    @classmethod
    def of(cls, x: np.ndarray) -> Self:
        return cls(x, x.strides[0] // x.itemsize)


def padded(count: int) -> int:
    return -(-count // LANES) * LANES


whole_vectors = inline(padded)


@inline
def maximum(x: Tile, y: Any) -> Tile:
    """Return the elementwise maximum, keeping any NaN in `x`."""
    return where(x < y, y, x)


@inline
def exp(x: Tile) -> Tile:
    """Compute exp as 2ⁿ times a polynomial, within two ulps. Subnormal results, being slow, become zero."""
    y = where(x > 88.0, 88.0, x)
    rounded = y * 1.44269504 + ROUNDER
    n = rounded - ROUNDER
    r = y - n * 0.693359375 + n * 2.12194440e-4
    series = (((r * 1.38146130e-3 + 8.36870982e-3) * r + 4.16683874e-2) * r + 0.166665207) * r + 0.499999935
    power_of_two = reinterpret(reinterpret(rounded) + 127 << 23)
    return where(x < -87.0, 0.0, ((series * r + 1.0) * r + 1.0) * power_of_two)


@inline
def sigmoid(x: Tile) -> Tile:
    return 1.0 / (1.0 + exp(0.0 - x))


@jit
def copy(source: Pointer, out: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store_some(out + i, load_some(source + i, count - i), count - i)


@jit
def fill(out: Pointer, count: int, value: Any) -> None:
    for i in range(0, count, LANES):
        store(out + i, zeros(1) + value)


@jit
def sum_of_squares(x: Pointer, count: int) -> Any:
    squares = zeros(1)
    for i in range(0, count, LANES):
        some = load_some(x + i, count - i)
        squares += some * some
    return total(squares)


@jit
def dot(a: Pointer, b: Pointer, count: int) -> Any:
    products = zeros(1)
    for i in range(0, count, LANES):
        products += load_some(a + i, count - i) * load_some(b + i, count - i)
    return total(products)


@jit
def normalize(x: Pointer, weight: Pointer, count: int, eps: Any) -> None:
    """Apply RMSNorm to `x` in place."""
    shrink = 1 / np.sqrt(sum_of_squares(x, count) / count + eps)
    for i in range(0, count, LANES):
        store_some(x + i, load_some(x + i, count - i) * shrink * load_some(weight + i, count - i), count - i)


@inline
def _butterfly(x: Tile, partners: Tile, distance: int, block: int) -> Tile:
    return partners + where(lanes() & distance > 0, -1.0, 1.0) * x if distance < block else x


@jit
def hadamard(x: Pointer, count: int, block: int, scale: Any) -> None:
    """Apply a scaled FWHT in place to each run of `block`: four levels in a vector, then across vectors."""
    for first in range(0, count, max(block, LANES)):
        run = x + first
        for i in range(0, block, LANES):
            v = load(run + i) * scale
            v = _butterfly(v, swap(v, 1), 1, block)
            v = _butterfly(v, swap(v, 2), 2, block)
            v = _butterfly(v, swap(v, 4), 4, block)
            store(run + i, _butterfly(v, swap(v, 8), 8, block))
        distance = LANES
        while distance < block:
            for pair in range(0, block // 2, LANES):
                low = run + (pair + (pair & -distance))
                a, b = load(low), load(low + distance)
                store(low, a + b)
                store(low + distance, a - b)
            distance *= 2
