"""One stage's memory on its device: weights, caches and arenas."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringlet.engine.budget import Budget
from ringlet.engine.host_room import PAGES_AT_ONCE
from ringlet.engine.plan import Stage
from ringlet.engine.prefixes import Copy, Kind
from ringlet.graph.errand import Errand
from ringlet.graph.ir import Graph
from ringlet.graph.memory import plan_memory
from ringlet.graph.segment import Bound, bind
from ringlet.ops.batch import Batch, Bucket, count_pages
from ringlet.ops.op import Cache, Context, Store
from ringlet.ops.packed_matmul import LAYOUTS
from ringlet.progress import progress
from ringlet.weights import WeightFile


def load_weights(stage: Stage, store: Store, file: WeightFile) -> None:
    """Puts the matrices in the order that the stage's kernels read. References read the file's map."""
    if layout := LAYOUTS.get(stage.device.kernels):
        with progress("Loading", stage.weight_bytes) as advance:

            def moved(nbytes: int) -> None:
                if not stage.device.is_gpu:
                    file.release()  # or the process would hold its weights twice
                advance(nbytes)

            for matrix in stage.matrices:
                layout.make_resident(store, matrix, moved)
        torch.cuda.empty_cache()


class Workspace:
    def __init__(self, stage: Stage, budget: Budget, file: WeightFile, host: "Workspace | None") -> None:
        """`host` runs this stage's errands."""
        self._host, self._slots, self._pages = host, budget.slots, budget.pages
        self.stage, self.device, self._store = stage, stage.device, Store(stage.device)
        self._max_pages, place = count_pages(budget.context), stage.device.place
        self._twins = budget.twins if stage.window else 0
        self._host_pools: dict[tuple[Kind, int], list[Tensor]] = {}
        with self.device.in_use():
            load_weights(stage, self._store, file)
            # Whole from the start: a scratch that grows leaves its smaller selves to the earlier launches.
            self._store.scratch(((stage.scratch_bytes(budget.slots, budget.prefill_tokens),), torch.uint8))
            # Never cleared, so a CPU commits a page or a slot only when a sequence first writes it.
            counts = {"page": budget.pages, "twin": budget.twins, "state": budget.slots + stage.spare_slots}
            self.caches = {
                op: [
                    torch.empty((counts[self._kind(cache)], *shape), dtype=cache.dtype, device=place)
                    for shape in cache.shapes
                ]
                for op, cache in stage.caches.items()
            }
            sizes = stage.arena_sizes(budget.slots, budget.prefill_tokens)
            self._arenas = {
                graph: torch.empty(size, dtype=torch.float32, device=place) for graph, size in sizes.items()
            }
            self.latest = torch.zeros(budget.draft_places.stop, dtype=torch.int32, device=place)

    def copy(self, copy: Copy) -> None:
        """In the order of the device's stream, so the host does not wait."""
        sources, targets = (self._entry(copy.kind, index) for index in (copy.source, copy.target))
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source, non_blocking=True)

    def pin_host_states(self, count: int) -> None:
        """Pinning a state's memory takes longer than a short prompt does."""
        for index in range(count if self.device.is_gpu else 0):
            self._entry("state", self._slots + index)

    def _kind(self, cache: Cache) -> Kind:
        return "twin" if cache.window and self._twins else "page" if cache.paged else "state"

    def _entry(self, kind: Kind, index: int) -> list[Tensor]:
        """Those past the slots and pages are the host's, in small pools allocated when first used."""
        on_device, at_once = (self._slots, 1) if kind == "state" else (self._pages, PAGES_AT_ONCE)
        if index < on_device:
            ops = [op for op, cache in self.stage.caches.items() if self._kind(cache) == kind]
            return [pool[index] for op in ops for pool in self.caches[op]]
        number, row = divmod(index - on_device, at_once)
        if (kind, number) not in self._host_pools:
            self._host_pools[kind, number] = [
                torch.empty(at_once, *t.shape, dtype=t.dtype, device="cpu", pin_memory=self.device.is_gpu)
                for t in self._entry(kind, 0)
            ]
        return [pool[row] for pool in self._host_pools[kind, number]]

    def context(self, bucket: Bucket) -> Context:
        batch = Batch(bucket, self.device, max_pages=self._max_pages, latest=self.latest, twins=self._twins)
        return Context(self.device, self._store, batch, self.caches)

    def bind(self, graph: Graph, bucket: Bucket, *, arena: Graph | None = None) -> tuple[Context, Bound]:
        """A graph that is not the stage's own borrows the `arena` of one that is."""
        bound = self._place(graph, context := self.context(bucket), arena or graph)
        if self._host and (errands := [launch for launch in bound.launches if isinstance(launch, Errand)]):
            self._host.connect(errands, bucket)
        return context, bound

    def connect(self, errands: Sequence[Errand], bucket: Bucket) -> None:
        """They run one at a time, so they share their memory."""
        from ringlet.ops.cpu.program import Program

        batch = Batch(bucket, self.device, max_pages=0, latest=self.latest)
        context, program = Context(self.device, self._store, batch, {}), None
        for errand in errands:
            launches, inputs, outputs, _ = self._place(errand.graph, context, self.stage.errands[0])
            program = Program(launches, after=program)
            errand.connect(program.run, batch.live, inputs, outputs)

    def _place(self, graph: Graph, context: Context, owner: Graph) -> Bound:
        """In the arena of `owner`."""
        memory = plan_memory(graph, context.batch.bucket.rows, self.device)
        if memory.size > len(self._arenas[owner]):  # few rows may share less memory than many
            self._arenas[owner] = self._arenas[owner].new_empty(memory.size)
        return bind(graph, context, memory, self._arenas[owner])
