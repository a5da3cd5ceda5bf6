"""Repacks a matrix from its file into the layout of `layout.py`, on all threads, at about a copy's speed."""

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.base import Fill
from ringlet.backends.cpu.core.arguments import address_of
from ringlet.backends.cpu.core.arithmetic import padded, whole_vectors
from ringlet.backends.cpu.core.context import Device, Store
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import inline, jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.threads import LaunchTable
from ringlet.backends.cpu.core.values import Pointer, Tile
from ringlet.backends.cpu.core.vector import (
    call_entry,
    lanes,
    load,
    load_words,
    prefetch,
    store,
    transposed,
    view,
)
from ringlet.backends.cpu.matmul.bit_moves import MOVE_FIELDS, bit_moves
from ringlet.backends.cpu.matmul.layout import TILE, Tiled, placeholder, repack
from ringlet.gguf import is_in_file
from ringlet.quant import Coding, Packed
from ringlet.weights import Matrix

FILL_BYTES = 64 << 20  # of the file for each thread, between two returns to Python
TASK_BYTES, MAX_TASK_BYTES = 256 << 10, 8 << 20  # A task's pages of the file are resident until it ends.
NUMPY_TASKS = 128  # between two calls of `advance`, which may give the file's pages back
MADVISE = 0 if sys.platform == "win32" else ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0
MADV_DONTNEED = 4
OVERREAD = 4 * LANES  # The kernel reads whole vectors, so up to this many bytes past a row's end.


class Target(NamedTuple):
    """A plane of the result."""

    start: Any  # bytes
    itemsize: int
    elements: int  # for each run of a row


class Pages(NamedTuple):
    """How a task drops the pages that it has read, so that the process never holds its weights twice."""

    madvise: int  # the function's address; 0 if the rows are not in a file, and so must stay
    start: int  # the address of the rows
    size: int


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
    pages: Pages,
) -> None:  # fmt: skip
    """Transpose each run of 16 rows into words with a row in each lane, and apply `BitMoves` to those."""
    words, first, stop = view(scratch, "int32"), task * tiles // tasks, (task + 1) * tiles // tasks
    for tile in range(first, stop):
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
    if pages.madvise:
        start = (pages.start + first * TILE * stride) & -pages.size
        end = pages.start + (stop * TILE - 1) * stride + runs * run_bytes
        call_entry(pages.madvise, start, end - start, MADV_DONTNEED)


def make_resident(
    store: Store, matrix: Matrix, advance: Callable[[int], None] = lambda nbytes: None
) -> Tiled:
    def load() -> Tiled:
        _fill(store.device, {matrix: (planes := _allocate(store, matrix))}, advance)
        return planes

    return store.keep(matrix, load)


def reserve(store: Store, matrices: Iterable[Matrix]) -> list[Fill]:
    """Allocate the matrices, and return calls that each fill several, with no Python between them."""
    groups: list[dict[Matrix, Tiled]] = []
    room = 0
    for matrix in matrices:
        if room <= 0:
            groups.append({})
            room = FILL_BYTES * store.device.processors
        groups[-1][matrix] = store.keep(matrix, partial(_allocate, store, matrix))
        room -= matrix.nbytes
    return [partial(_fill, store.device, group) for group in groups]


def _allocate(store: Store, matrix: Matrix) -> Tiled:
    kind, tiles = matrix.type, -(-matrix.rows // TILE)
    shapes = (((tiles, x.shape[1] * matrix.width // kind.block, TILE), x.dtype) for x in placeholder(kind))
    return Tiled(*(store.pool.allocate(*shape) for shape in shapes))


def _fill(device: Device, group: Mapping[Matrix, Tiled], advance: Callable[[int], None]) -> None:
    launches, nbytes = list[CpuLaunch](), 0
    for matrix, planes in group.items():
        if matrix.type.coding == Coding.TRITS:
            _repack_in_numpy(device, matrix, planes, advance)
        else:
            launches += _bind_repacking(device, matrix, planes)
            nbytes += matrix.nbytes
    if launches:
        LaunchTable(launches).run()
        advance(nbytes)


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


def _bind_repacking(device: Device, matrix: Matrix, planes: Tiled) -> Iterator[CpuLaunch]:
    kind, threads = matrix.type, device.processors
    run = kind.block if kind.dtype is None else math.gcd(matrix.width, 64)
    runs, run_bytes = matrix.width // run, kind.nbytes(run)
    for first, rows in _whole_tiles(matrix):
        targets = tuple(
            Target(x[first // TILE :].view(np.uint8), x.itemsize, x.shape[1] // runs) for x in planes
        )
        tiles, rounds = len(rows) // TILE, -(-rows.size // (threads * MAX_TASK_BYTES))
        # The tasks are long, so that the threads fault on separate pages.
        tasks = min(threads * rounds, tiles, -(-rows.size // TASK_BYTES))
        pages = Pages(MADVISE * is_in_file(rows), address_of(rows), mmap.PAGESIZE)
        moves = bit_moves(kind, run_bytes)
        arguments = rows, rows.strides[0], tiles, tasks, runs, run_bytes, *moves, targets, pages
        yield CpuLaunch(repack_tiles, tasks, device, *arguments, scratch=padded(run_bytes) * LANES)


def _repack_in_numpy(device: Device, matrix: Matrix, planes: Tiled, advance: Callable[[int], None]) -> None:
    step = max(TASK_BYTES // matrix.type.nbytes(matrix.width) // TILE, 1)

    def repack_some(first: int) -> int:
        some = matrix.cut(first * TILE, (first + step) * TILE)
        for out, plane in zip(planes, repack(Packed(matrix.type, _joined(some))), strict=True):
            out[first : first + step] = plane
        return some.nbytes

    starts = range(0, len(planes.codes), step)
    with ThreadPoolExecutor(device.processors) as pool:
        for first in range(0, len(starts), NUMPY_TASKS):
            advance(sum(pool.map(repack_some, starts[first : first + NUMPY_TASKS])))
