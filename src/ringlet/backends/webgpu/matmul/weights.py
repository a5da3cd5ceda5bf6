"""Loads a matrix onto the device, in shards that each fit one binding, and binds them to kernels."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.webgpu.core.buffer import Array, GpuBuffer, Param
from ringlet.backends.webgpu.core.context import Context, Store, ceil_div
from ringlet.backends.webgpu.core.memory import GpuMemory
from ringlet.backends.webgpu.matmul.layout import QUAD, UNIT, layout_of
from ringlet.quant import DType, WeightType
from ringlet.quant.table import FP4
from ringlet.weights import Matrix

SLICE_BYTES = 24 << 20  # of the file, uploaded and repacked at a time
MAX_SHARD_BYTES = 1 << 30


class Shard(NamedTuple):
    first_row: int
    quads: GpuBuffer


def make_resident(
    store: Store, matrix: Matrix, advance: Callable[[int], None] = lambda nbytes: None
) -> list[Shard]:
    """Return the matrix's shards, which are loaded on the first call."""
    memory, words = store.memory, layout_of(matrix.type, matrix.width).words
    step = min(memory.device.max_binding_bytes, MAX_SHARD_BYTES) // (4 * words) * QUAD

    def load(first_row: int) -> Shard:
        rows = matrix.cut(first_row, first_row + step)
        quads = memory.alloc((ceil_div(rows.rows, QUAD), words), DType.I32)
        if not memory.is_dry:
            _repack(memory, rows, quads, advance)
        return Shard(first_row, quads)

    return store.keep(matrix, lambda: [*map(load, range(0, matrix.rows, step))])


def _repack(memory: GpuMemory, matrix: Matrix, quads: GpuBuffer, advance: Callable[[int], None]) -> None:
    """Upload the file's bytes as they are, and let the device reorder them."""
    kind, row_bytes = matrix.type, matrix.type.nbytes(matrix.width)
    step = max(SLICE_BYTES // row_bytes // QUAD, 1) * QUAD
    staging = memory.alloc((min(step, matrix.rows) * row_bytes,), DType.I8)
    block = np.zeros(kind.block_bytes, np.uint8)
    counts = tuple(len(plane.read(block)) for plane in kind.layout.values())
    for first in range(0, matrix.rows, step):
        some = matrix.cut(first, first + step)
        parts = [np.asarray(piece.blocks).view(np.int8) for piece in some.pieces]
        memory.upload(np.concatenate(parts) if len(parts) > 1 else parts[0], staging)
        launch = memory.launch(
            "matmul/repack", [ceil_div(quads.width, 128), ceil_div(some.rows, QUAD)], THREADS=128,
            ROW_BYTES=row_bytes, COUNTS=counts, rows=Param(some.rows), first_quad=Param(first // QUAD),
            blocks=Array(staging, "u32", read_only=True), quads=Array(quads, "u32"), **_describe(matrix),
        )  # fmt: skip
        launch.enqueue()
        advance(some.nbytes)


def _describe(matrix: Matrix) -> dict[str, Any]:
    (words, sections), units = layout_of(matrix.type, matrix.width), ceil_div(matrix.width, UNIT)
    return {"KIND": matrix.type, "SECTIONS": sections, "QUAD_WORDS": words, "UNITS": units}


def bind_shards(context: Context, matrix: Matrix) -> Iterator[dict[str, Any]]:
    """Yield the arguments of `decode.wgsl` for each shard. A kernel skips the rows that its shard lacks."""
    kind, shards = matrix.type, make_resident(context.store, matrix)
    shared = _describe(matrix) | {
        "WIDTH": matrix.width,
        "IS_FP4": kind.levels == FP4,
        "SHARDED": len(shards) > 1,
    }
    if kind.levels and kind.levels != FP4:
        table = context.store.keep(kind, lambda: context.store.memory.constant(_codebook(kind)))
        shared["codebook"] = Array(table, "u32", read_only=True)
    views = {"words4": "vec4u"} if kind.dtype else {"words4": "vec4u", "words2": "vec2u", "words": "u32"}
    for first_row, quads in shards:
        own = {"first_quad": Param(first_row // QUAD), "quads": Param(len(quads))} if len(shards) > 1 else {}
        yield shared | own | {name: Array(quads, element, read_only=True) for name, element in views.items()}


def _codebook(kind: WeightType) -> np.ndarray:
    """Return the signed bytes of a grid's entries, or a word with those of each pair of 4-bit codes."""
    levels, pairs = np.array(kind.levels, np.int8), np.arange(256)
    if kind.grid:
        return np.ascontiguousarray(levels[kind.grid.entries]).view(np.int32).ravel()
    return np.pad(levels[np.stack([pairs & 15, pairs >> 4], 1)], ((0, 0), (0, 2))).view(np.int32).ravel()
