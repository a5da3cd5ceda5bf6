"""Copies a matrix from its file to the GPU, and repacks it there into the layout of `layout.py`."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.common.context import Store, as_tensor
from ringlet.backends.common.grid_words import grid_table
from ringlet.backends.triton.matmul.layout import Resident, repack, restore_rows
from ringlet.backends.triton.matmul.orders import NIBBLES
from ringlet.quant import Packed, WeightType
from ringlet.weights import Matrix

__all__ = ["make_resident", "repack", "restore_rows"]  # This module is the back end's `Repacker`.

SLICE_BYTES = 16 << 20  # of the file, for one pass of the kernel
SLICES_IN_FLIGHT = 4
SLICE_WEIGHTS = 1 << 25  # for PyTorch, whose many passes each take a byte for every weight


def make_resident(
    store: Store, matrix: Matrix, advance: Callable[[int], None] = lambda nbytes: None
) -> Resident:
    def load() -> Resident:
        kind, width, place = matrix.type, matrix.width, store.place
        if kind.grid:  # Upload the codebook now, because its first use may be in a graph capture.
            grid_table(kind, NIBBLES, place)
        resident = Resident(*(_many_rows(row, matrix.rows, place) for row in _one_row(kind, width)))
        has_kernel = place.type == "cuda" and moves_of(kind, width) is not None
        step = max(SLICE_BYTES // kind.nbytes(width) if has_kernel else SLICE_WEIGHTS // width, 1)
        for first in range(0, matrix.rows, step):
            packed = Packed(kind, _upload(matrix.cut(first, first + step), store))
            targets = [plane[first : first + step] for plane in _present(resident)]
            if has_kernel:
                repack_by_kernel(store, packed, targets)
            else:
                for target, plane in zip(targets, _present(repack(packed)), strict=True):
                    target.copy_(plane)
            advance(packed.nbytes)
        return resident

    return store.keep(matrix, load)


def repack_by_kernel(store: Store, packed: Packed, targets: Sequence[Tensor]) -> None:
    """Write the planes that `repack` returns, each in one pass."""
    from ringlet.backends.triton.matmul.bit_moves import apply_moves

    with torch.cuda.device_of(packed.blocks):
        for moves, target in zip(moves_of(packed.type, packed.width) or (), targets, strict=True):
            apply_moves(store.constant(moves), packed.blocks, _bytes(target))


@cache
def moves_of(kind: WeightType, width: int) -> list[np.ndarray] | None:
    """Return each plane's moves. Floats need none; base 3, and signs that end in a parity bit, have none."""
    from ringlet.backends.triton.matmul.bit_moves import find_moves

    def repack_bytes(rows: np.ndarray) -> list[np.ndarray]:
        return [_bytes(plane).numpy() for plane in _present(repack(Packed(kind, as_tensor(rows))))]

    return find_moves(repack_bytes, kind.nbytes(width)) if kind.dtype is None else None


def _upload(matrix: Matrix, store: Store) -> Tensor:
    """Join the pieces on the device. A copy to pinned memory reads on all cores, and needs no wait."""
    pieces = [as_tensor(piece.blocks) for piece in matrix.pieces]
    pins = pieces[0].is_cpu and store.place.type == "cuda"
    if pins:
        _await_uploads(store)
    joined = pieces[0].new_empty((matrix.rows, pieces[0].shape[1]), pin_memory=pins)
    for piece, rows in zip(pieces, joined.split([len(piece) for piece in pieces]), strict=True):
        rows.copy_(piece)
    return joined.to(store.place, non_blocking=pins)


def _await_uploads(store: Store) -> None:
    """Keep the host from running far ahead of a slow link, since PyTorch never gives pinned memory back."""
    queued: deque[torch.cuda.Event] = store.keep("uploads", deque)
    queued.append(torch.cuda.current_stream(store.place).record_event())
    if len(queued) > SLICES_IN_FLIGHT:
        queued.popleft().synchronize()


@cache
def _one_row(kind: WeightType, width: int) -> Resident:
    return repack(Packed(kind, torch.zeros(1, kind.nbytes(width), dtype=torch.uint8, device="cpu")))


def _many_rows(row: Tensor | None, count: int, place: torch.device) -> Any:
    return None if row is None else row.new_empty((count, *row.shape[1:]), device=place)


def _present(resident: Resident) -> list[Tensor]:
    return [plane for plane in resident if plane is not None]


def _bytes(plane: Tensor) -> Tensor:
    return plane.flatten(1).contiguous().view(torch.uint8)
