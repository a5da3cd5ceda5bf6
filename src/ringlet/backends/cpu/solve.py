"""Forward substitution, on 16 right-hand columns at a time."""

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.cpu.core.context import Device
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import load, load_some, store, store_some


@jit
def substitute(
    system: int,
    solved: Pointer,
    a: Pointer,
    b: Pointer,
    x: Pointer,
    n: int,
    columns: int,
    unit_diagonal: bool,
) -> None:
    for first in range(0, columns, LANES):
        for i in range(n):
            row, at = a + (system * n + i) * n, (system * n + i) * columns + first
            rest = load_some(b + at, columns - first)
            for j in range(i):
                rest -= row[j] * load(solved + j * LANES)
            rest = rest if unit_diagonal else rest / row[i]
            store(solved + i * LANES, rest)
            store_some(x + at, rest, columns - first)


def bind(device: Device, a: np.ndarray, b: np.ndarray, x: np.ndarray, unit_diagonal: bool) -> list[Launch]:
    systems, n, columns = x.shape
    arguments = np.ascontiguousarray(a), np.ascontiguousarray(b), x, n, columns, unit_diagonal
    return [CpuLaunch(substitute, systems, device, *arguments, scratch=n * LANES)]
