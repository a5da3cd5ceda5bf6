"""Repacks a matrix from its file into the layout of `layout.py`, on all threads, at about a copy's speed."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.cpu.core.arithmetic import padded, whole_vectors
from ringlet.backends.cpu.core.context import Device, Store
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import inline, jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.threads import LaunchTable
from ringlet.backends.cpu.core.values import Pointer, Tile
from ringlet.backends.cpu.core.vector import lanes, load, load_words, prefetch, store, transposed, view
from ringlet.backends.cpu.matmul.bit_moves import MOVE_FIELDS, bit_moves
from ringlet.backends.cpu.matmul.layout import TILE, Tiled, placeholder, repack
from ringlet.quant import Coding, Packed
from ringlet.weights import Matrix

SLICE_BYTES = 32 << 20  # of the file between two calls of `advance`, which may give its pages back
TASK_BYTES = 256 << 10
OVERREAD = 4 * LANES  # The kernel reads whole vectors, so up to this many bytes past a row's end.


class Target(NamedTuple):
    """A plane of the result."""

    start: Any  # bytes
    itemsize: int
    elements: int  # for each run of a row


@inline
def _store_element(plane: Target, index: int, x: Tile) -> None:
    if plane.itemsize == 4:
        store(view(plane.start, "int32") + index * LANES, x)
    elif plane.itemsize == 2:
        store(view(plane.start, "int16") + index * LANES, x)
    else:
        store(plane.start + index * LANES, x)


@jit
def repack_tiles(
    task: int, scratch: Pointer, rows: Pointer, stride: int, tiles: int, tasks: int, runs: int,
    run_bytes: int, moves: Pointer, ends: Pointer, constants: Pointer, planes: tuple[Target, ...],
) -> None:  # fmt: skip
    """Transpose each run of 16 rows into words with a row in each lane, and apply `BitMoves` to those."""
    words = view(scratch, "int32")
    for tile in range(task * tiles // tasks, (task + 1) * tiles // tasks):
        for run in range(runs):
            source = rows + tile * TILE * stride + run * run_bytes
            for byte in range(0, TILE * run_bytes, 64):  # The next tile is fetched in the file's own order.
                prefetch(rows + ((tile + 1) * stride + run * run_bytes) * TILE + byte)
            for word in range(0, whole_vectors((run_bytes + 3) // 4), LANES):
                store(words + word * LANES, transposed(load_words(source + 4 * word, stride)))
            element, move = 0, 0
            for plane in planes:
                for i in range(plane.elements):
                    result = lanes() * 0 + constants[element]
                    while move < ends[element]:
                        x, bits = (
                            load(words + moves[MOVE_FIELDS * move] * LANES),
                            moves[MOVE_FIELDS * move + 1],
                        )
                        result ^= (x << bits | x >> (-bits & 31)) & moves[MOVE_FIELDS * move + 2]
                        move += 1
                    _store_element(plane, (tile * runs + run) * plane.elements + i, result)
                    element += 1


def make_resident(
    store: Store, matrix: Matrix, advance: Callable[[int], None] = lambda nbytes: None
) -> Tiled:
    def load() -> Tiled:
        kind, tiles = matrix.type, -(-matrix.rows // TILE)
        shapes = [
            ((tiles, x.shape[1] * matrix.width // kind.block, TILE), x.dtype) for x in placeholder(kind)
        ]
        planes = Tiled(*(store.pool.allocate(*shape) for shape in shapes))
        step = max(SLICE_BYTES // kind.nbytes(matrix.width) // TILE, 1)
        repack_slice = _repack_in_numpy if kind.coding == Coding.TRITS else _repack_natively
        for first in range(0, tiles, step):
            some = matrix.cut(first * TILE, (first + step) * TILE)
            repack_slice(store.device, some, Tiled(*(plane[first : first + step] for plane in planes)))
            advance(some.nbytes)
        return planes

    return store.keep(matrix, load)


def _joined(matrix: Matrix) -> np.ndarray:
    """Copy the rows into whole tiles, with room behind them for the kernel's last read."""
    shape = -(-matrix.rows // TILE) * TILE, matrix.type.nbytes(matrix.width)
    rows = np.zeros(math.prod(shape) + OVERREAD, np.uint8)[:-OVERREAD].reshape(shape)
    np.concatenate([np.asarray(piece.blocks) for piece in matrix.pieces], out=rows[: matrix.rows])
    return rows


def _whole_tiles(matrix: Matrix) -> Iterator[tuple[int, np.ndarray]]:
    """Yield runs of whole tiles, each with its first row. Only those at the end of a piece are copied."""
    done, start, unsafe = 0, 0, -(-OVERREAD // matrix.type.nbytes(matrix.width))
    for piece in matrix.pieces:
        rows = np.asarray(piece.blocks)
        first, stop = -(-start // TILE) * TILE, (start + piece.rows - unsafe) // TILE * TILE
        if first < stop and rows.strides[1] == 1 and rows.strides[0] >= rows.shape[1]:
            if done < first:
                yield done, _joined(matrix.cut(done, first))
            yield first, rows[first - start : stop - start]
            done = stop
        start += piece.rows
    yield done, _joined(matrix.cut(done, start))


def _repack_natively(device: Device, matrix: Matrix, planes: Tiled) -> None:
    kind, launches = matrix.type, []
    run = kind.block if kind.dtype is None else math.gcd(matrix.width, 64)
    runs, run_bytes = matrix.width // run, kind.nbytes(run)
    for first, rows in _whole_tiles(matrix):
        targets = tuple(
            Target(x[first // TILE :].view(np.uint8), x.itemsize, x.shape[1] // runs) for x in planes
        )
        tiles = len(rows) // TILE
        tasks = min(
            device.processors, tiles, -(-rows.size // TASK_BYTES)
        )  # Long runs fault on separate pages.
        arguments = rows, rows.strides[0], tiles, tasks, runs, run_bytes, *bit_moves(kind, run_bytes), targets
        launches.append(CpuLaunch(repack_tiles, tasks, device, *arguments, scratch=padded(run_bytes) * LANES))
    LaunchTable(launches).run()


def _repack_in_numpy(device: Device, matrix: Matrix, planes: Tiled) -> None:
    step = max(TASK_BYTES // matrix.type.nbytes(matrix.width) // TILE, 1)

    def repack_some(first: int) -> None:
        rows = _joined(matrix.cut(first * TILE, (first + step) * TILE))
        for out, plane in zip(planes, repack(Packed(matrix.type, rows)), strict=True):
            out[first : first + step] = plane

    with ThreadPoolExecutor(device.processors) as pool:
        list(pool.map(repack_some, range(0, len(planes.codes), step)))
