"""A model as fused graphs, a stage for each device, and the memory that they need. It loads nothing."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from ringlet.device import Device
from ringlet.graph.ir import Graph
from ringlet.graph.memory import plan_memory
from ringlet.graph.rules import RULES, fuse
from ringlet.graph.trace import trace
from ringlet.models import open_model
from ringlet.ops.batch import Bucket
from ringlet.weights import WeightFile

LEAST_PREFILL = 16  # the narrowest tile of a matrix core
PREFILL_STEP = 256
LEAST_HEAD_ROWS = 32


def round_up(count: int) -> int:
    """To a power of two, so that few shapes are ever recorded."""
    return count and 1 << (count - 1).bit_length()


def bucket_for(decodes: int, prefill_tokens: int) -> Bucket:
    """Long prefills round more finely, because cuBLAS multiplies the padding too."""
    rounded = min(round_up(prefill_tokens), -(-prefill_tokens // PREFILL_STEP) * PREFILL_STEP)
    return Bucket(round_up(decodes), prefill_tokens and max(rounded, LEAST_PREFILL))


def most_head_rows(slots: int) -> int:
    return max(round_up(slots), LEAST_HEAD_ROWS)


class Stage:
    """A run of layers on one device. The first stage also has the embedding, and the last the head."""

    def __init__(self, device: Device, layers: range, trunk: Graph, head: Graph | None) -> None:
        self.device, self.layers, self.trunk, self.head = device, layers, trunk, head
        self.graphs = [trunk, head] if head else [trunk]
        self.ops = [op for graph in self.graphs for op in graph.ops()]
        self.matrices = list(dict.fromkeys(matrix for op in self.ops for matrix in op.matrices()))
        self.caches = {op: cache for op in self.ops if (cache := op.cache(device))}
        self.weight_bytes = sum(matrix.nbytes for matrix in self.matrices)
        paged = [cache for cache in self.caches.values() if cache.paged]
        self.page_bytes = sum(cache.entry_bytes for cache in paged if not cache.window)
        self.twin_bytes = sum(cache.entry_bytes for cache in paged if cache.window)
        self.window = max((cache.window for cache in paged), default=0)
        self.slot_bytes = sum(cache.entry_bytes for cache in self.caches.values() if not cache.paged)
        self._arena_sizes: dict[tuple[Graph, int], int] = {}

    @cached_property
    def free_bytes(self) -> int:
        """Read once, so that the choice of a split, its budget and the report of both agree."""
        return self.device.free_memory()

    def arena_sizes(self, slots: int, prefill_tokens: int) -> dict[Graph, int]:
        """In fp32 elements, for the largest step."""
        steps = self._most_rows(slots, prefill_tokens)
        for step in steps - self._arena_sizes.keys():
            self._arena_sizes[step] = plan_memory(*step, self.device).size
        return {graph: self._arena_sizes[graph, rows] for graph, rows in steps}

    def scratch_bytes(self, slots: int, prefill_tokens: int) -> int:
        steps = self._most_rows(slots, prefill_tokens)
        return max(op.scratch_bytes(rows, self.device) for graph, rows in steps for op in graph.ops())

    def _most_rows(self, slots: int, prefill_tokens: int) -> set[tuple[Graph, int]]:
        rows = bucket_for(slots, prefill_tokens).rows, most_head_rows(slots)
        return set(zip(self.graphs, rows, strict=False))


class Plan:
    """The stages' trunks run in turn on all of a step's tokens; the head only on those that need logits.

    Each device `ahead` takes its count of layers. `device` takes the others, and the head.
    """

    def __init__(
        self,
        file: WeightFile,
        device: Device,
        rules: Iterable[str] = RULES,
        *,
        ahead: Sequence[tuple[Device, int]] = (),
        context: int | None = None,
    ) -> None:
        model = open_model(file, context)
        rules = [name for name in rules if name not in device.settings.no_fuse]
        self.file, self.device, self.depth = file, device, model.depth
        self.vocabulary, self.trained_context = model.vocabulary, model.trained_context

        def trunk(layers: range, first: bool) -> Graph:
            if first:
                return fuse(trace(lambda tokens: model.layers(model.embed(tokens), layers)), rules)
            return fuse(trace(lambda x: model.layers(x, layers), model.width), rules)

        devices, cuts = [*(d for d, _ in ahead), device], [0, *accumulate(n for _, n in ahead), model.depth]
        runs = [range(start, stop) for start, stop in pairwise(cuts)]
        self.head = fuse(trace(model.head, model.width), rules)
        self.stages = [
            Stage(devices[i], layers, trunk(layers, first=i == 0), self.head if i == len(ahead) else None)
            for i, layers in enumerate(runs)
        ]
        model.check_nothing_is_left()
        self.ops = [op for stage in self.stages for op in stage.ops]
        self.window = max(stage.window for stage in self.stages)
        self.hardware = " + ".join(d.name for d in devices)
        self.gpu_layers = sum(len(stage.layers) for stage in self.stages if stage.device.kernels == "triton")
