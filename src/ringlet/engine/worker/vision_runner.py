"""Runs a vision encoder in pieces, so that the replies of other requests go on between them."""

from collections.abc import Callable, Generator, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ringlet.backends.base import Batch, Bindings, Bucket, Buffer, ScheduledSeq
from ringlet.engine.planning.buckets import tile_bucket
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.errors import ModelError
from ringlet.graph.ir import Graph, Node, Value
from ringlet.graph.memory import Place, plan_memory
from ringlet.graph.ops.base import BatchShape
from ringlet.graph.ops.state import count_pages
from ringlet.media.tiles import Grid, Tile
from ringlet.quant import DType

LOADED_AT_ONCE = 32 << 20  # bytes of weights that count as a step's work


class Pieces(NamedTuple):
    """A graph for one number of rows, linked as runs of launches. Each comes with its share of a step."""

    bindings: Bindings
    places: dict[Value, Place]
    runs: list[tuple[Callable[[], object], float]]


class VisionRunner:
    """Its generators yield the work that they have just queued, as a share of a full step of prefill."""

    def __init__(self, runner: ModelRunner) -> None:
        assert runner.plan.vision
        self._plan, self._backend, self._compiling = (
            runner.plan.vision,
            runner.plan.vision.backend,
            runner.compiling,
        )
        ops = (op for stage in runner.plan.stages for op in stage.backbone.ops())
        step = BatchShape([0], [runner.budget.prefill_tokens])
        self._step_operations = sum(op.work(step).operations for op in ops)
        self._programs: dict[tuple[Graph, int], Pieces] = {}
        self._loaded = False
        self._placed: Grid | None = None  # the grid whose position embeddings are on the device

    def encode(self, tile: Tile) -> Generator[float, None, np.ndarray]:
        """Return a tile's embeddings, `[tokens, width]`. The first tile also loads the encoder."""
        if not self._loaded:
            yield from self._load()
        plan, backend, encoder, grid = self._plan, self._backend, self._plan.encoder, tile.grid
        size, patches = tile_bucket(grid.tokens), grid.tokens * plan.group
        transformer = self._program(plan.transformer, size * plan.group)
        projector = self._program(plan.projector, size)
        pixels, positions = (
            transformer.bindings.values[value][:patches] for value in plan.transformer.inputs
        )
        backend.upload(encoder.by_patch(tile.pixels(), grid).astype(np.float32), pixels)
        if self._placed != grid:
            self._placed = None
            backend.upload(encoder.by_patch(encoder.positions(grid), grid), positions)
            self._placed = grid
        places = np.indices((1, grid.rows * encoder.merge, grid.columns * encoder.merge))[:, 0]
        coordinates = encoder.by_patch(places.transpose(1, 2, 0), grid)
        yield from _run(transformer, patches, coordinates=coordinates, key_ranges=encoder.key_ranges(grid))

        for output, merged in zip(plan.transformer.outputs, plan.projector.inputs, strict=False):
            place = Place(transformer.places[output].start, size, merged.width, merged.width)
            backend.copy(
                backend.view(self._arenas[plan.transformer], place), projector.bindings.values[merged]
            )
        yield from _run(projector, grid.tokens)
        rows = backend.download(projector.bindings.values[plan.projector.outputs[0]][: grid.tokens])()
        if not np.isfinite(rows[:, 0]).all():
            raise ModelError(f"{encoder.file.path} gives embeddings that are not finite; download it again.")
        order = encoder.token_order(grid)
        return rows if (np.diff(order) > 0).all() else rows[order.argsort()]

    def _load(self) -> Iterator[float]:
        plan, backend = self._plan, self._backend
        self._store = backend.new_store(plan.scratch_bytes)
        for matrix in plan.matrices:
            with self._compiling(backend):
                backend.load_matrix(self._store, matrix, lambda nbytes: None)
            yield matrix.nbytes / LOADED_AT_ONCE
        plan.encoder.file.release()
        backend.release_memory()
        self._arenas = {graph: backend.alloc((size,), DType.F32) for graph, size in plan.arena_sizes.items()}
        self._caches = {
            name: [backend.alloc((plan.pages, *shape), state.dtype) for shape in state.shapes]
            for name, state in plan.transformer.states().items()
        }
        self._loaded = True

    def _program(self, graph: Graph, rows: int) -> Pieces:
        if (graph, rows) not in self._programs:
            with self._compiling(self._backend):
                self._programs[graph, rows] = self._compile(graph, rows)
        return self._programs[graph, rows]

    def _compile(self, graph: Graph, rows: int) -> Pieces:
        backend, memory = self._backend, plan_memory(graph, rows, self._backend.needs)
        latest: Buffer = backend.constant(np.zeros(1, np.int32))
        batch = Batch(Bucket(0, rows), backend, max_pages=self._plan.pages, latest=latest)
        if memory.size > len(self._arenas[graph]):  # A small bucket may reuse less memory than a large one.
            self._arenas[graph] = backend.alloc((memory.size,), DType.F32)
            self._programs.clear()
        values = {value: backend.view(self._arenas[graph], place) for value, place in memory.places.items()}
        bindings = Bindings(self._store, batch, values, self._caches)
        pieces, shares = self._divide(graph, rows)
        launches = groupby(backend.lower(graph, bindings), key=lambda each: pieces[each[0]])
        runs = [(backend.link([launch for _, launch in run], self._store), shares[i]) for i, run in launches]
        return Pieces(bindings, memory.places, runs)

    def _divide(self, graph: Graph, rows: int) -> tuple[dict[Node, int], list[float]]:
        """Give each node the number of its piece, which ends once it has a quarter of a step's work."""
        pieces, shares = {}, [0.0]
        for node in graph.schedule():
            if shares[-1] >= 1 / 4:
                shares.append(0.0)
            pieces[node] = len(shares) - 1
            shares[-1] += node.op.work(BatchShape([0], [rows])).operations / self._step_operations
        return pieces, shares


def _run(
    program: Pieces, rows: int, coordinates: np.ndarray | None = None, key_ranges: np.ndarray | None = None
) -> Iterator[float]:
    seq = ScheduledSeq([0] * rows, 0, range(count_pages(rows)), 0, 0)
    program.bindings.batch.load([], [seq._replace(coordinates=coordinates, key_ranges=key_ranges)])
    for run, share in program.runs:
        run()
        yield share
