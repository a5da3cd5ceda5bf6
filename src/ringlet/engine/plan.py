"""A model as fused graphs, a stage for each device, and the memory that they need. It loads nothing."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise

from ringlet.device import Device
from ringlet.engine.drafts.choice import can_pay, kind_of_drafts
from ringlet.engine.drafts.costs import BLOCK_SLOWNESS, step_costs
from ringlet.graph.errand import Away
from ringlet.graph.ir import Graph
from ringlet.graph.memory import plan_memory
from ringlet.graph.offload import send_experts_away
from ringlet.graph.rules import RULES, fuse
from ringlet.graph.trace import previous, trace
from ringlet.models import Decoder, open_model
from ringlet.ops.batch import Bucket
from ringlet.ops.experts import FanIn, FanOut
from ringlet.ops.flash_attention import Attention
from ringlet.ops.op import Op
from ringlet.ops.packed_matmul import Matmul
from ringlet.quant import WeightType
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


def weights_read(ops: Iterable[Op], tokens: int) -> float:
    """The bytes that a step multiplies by."""
    return sum(
        op.matrix.nbytes if isinstance(op, Matmul) else op.bank.matrix.nbytes * op.router.share_chosen(tokens)
        for op in ops
        if isinstance(op, Matmul | FanOut | FanIn)
    )


class Stage:
    """A run of layers on one device. The first stage also has the embedding, and the last the head.

    `errands` are the parts of a later stage that run here, and `draft` is the model's MTP block.
    """

    def __init__(
        self,
        device: Device,
        layers: range,
        trunk: Graph,
        *,
        spare_slots: int,
        head: Graph | None = None,
        draft: Graph | None = None,
        errands: Sequence[Graph] = (),
    ) -> None:
        self.device, self.layers, self.trunk, self.head, self.draft = device, layers, trunk, head, draft
        self.name = device.name
        self.graphs, self.errands = [trunk, head] if head else [trunk], errands
        self.ops = [op for graph in (*self.graphs, *errands, draft) if graph for op in graph.ops()]
        self.matrices = list(dict.fromkeys(matrix for op in self.ops for matrix in op.matrices()))
        self.caches = {op: cache for op in self.ops if (cache := op.cache(device))}
        self.weight_bytes = sum(matrix.nbytes for matrix in self.matrices)
        paged = [cache for cache in self.caches.values() if cache.paged]
        self.page_bytes = sum(cache.entry_bytes for cache in paged if not cache.window)
        self.twin_bytes = sum(cache.entry_bytes for cache in paged if cache.window)
        self.window = max((cache.window for cache in paged), default=0)
        self.slot_bytes = sum(cache.entry_bytes for cache in self.caches.values() if not cache.paged)
        self.spare_slots = spare_slots  # for the states after unchecked drafts
        self._arena_sizes: dict[tuple[Graph, int], int] = {}

    @cached_property
    def free_bytes(self) -> int:
        """Read once, so that the choice of a split, its budget and the report of both agree."""
        return self.device.free_memory()

    def host_bytes(self, *, paged: bool) -> int:
        """Of a page's copy, or a slot's. PyTorch rounds each piece of pinned memory up to a power of two."""
        caches = (cache for cache in self.caches.values() if cache.paged == paged)
        pieces = (math.prod(shape) * cache.dtype.itemsize for cache in caches for shape in cache.shapes)
        return sum(map(round_up, pieces) if self.device.is_gpu else pieces)

    def arena_sizes(self, slots: int, prefill_tokens: int) -> dict[Graph, int]:
        """In fp32 elements, for the largest step. All errands share the arena of the first."""
        steps = self._most_rows(slots, prefill_tokens)
        for step in steps - self._arena_sizes.keys():
            self._arena_sizes[step] = plan_memory(*step, self.device).size
        sizes = {graph: self._arena_sizes[graph, rows] for graph, rows in steps}
        if self.errands:
            sizes[self.errands[0]] = max(map(sizes.pop, self.errands))
        return sizes

    def scratch_bytes(self, slots: int, prefill_tokens: int) -> int:
        steps = self._most_rows(slots, prefill_tokens)
        return max(op.scratch_bytes(rows, self.device) for graph, rows in steps for op in graph.ops())

    def _most_rows(self, slots: int, prefill_tokens: int) -> set[tuple[Graph, int]]:
        rows = bucket_for(slots, prefill_tokens).rows, most_head_rows(slots)
        return set(zip(self.graphs, rows, strict=False)) | {(errand, rows[0]) for errand in self.errands}


class Plan:
    """The stages' trunks run in turn on all of a step's tokens; the head only on those that need logits.

    Each device `ahead` takes its count of layers. `device` takes the others, and the head.
    The first device ahead also takes the routed experts that the setting `n_cpu_moe` gives it.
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
        self._rope_context = model.context if model.rope_follows_context else None
        self._again = partial(Plan, file, device, rules, ahead=ahead)

        def trunk(layers: range, first: bool) -> Graph:
            if first:
                return fuse(trace(lambda tokens: model.layers(model.embed(tokens), layers)), rules)
            graph = trace(lambda x: model.layers(x, layers), model.width)
            mixtures = max(device.settings.n_cpu_moe - layers.start, 0)
            return fuse(send_experts_away(graph, mixtures, rules), rules)

        devices, cuts = [*(d for d, _ in ahead), device], [0, *accumulate(n for _, n in ahead), model.depth]
        runs = [range(start, stop) for start, stop in pairwise(cuts)]
        self.head = fuse(trace(model.head, model.width), rules)
        trunks = [trunk(layers, first=i == 0) for i, layers in enumerate(runs)]
        errands = [op.graph for graph in trunks[1:] for op in graph.ops() if isinstance(op, Away)]
        self._weigh([op for graph in (*trunks, self.head, *errands) for op in graph.ops()])
        if draft := self._choose_drafts(model, rules):  # every step writes the block's keys and values
            shift = fuse(trace(lambda x: previous(model.final_norm(x)), model.width), rules)
            (attention,) = (node for node in draft.schedule() if isinstance(node.op, Attention))
            trunks[-1] = trunks[-1].then(shift).then(draft.as_far_as(attention)).giving(trunks[-1].outputs)
        stage = partial(Stage, spare_slots=1 if self.drafts else 0)
        self.stages = [
            *(stage(devices[i], runs[i], trunks[i], errands=() if i else errands) for i in range(len(ahead))),
            stage(device, runs[-1], trunks[-1], head=self.head, draft=draft),
        ]
        model.check_nothing_is_left()
        self.ops = [op for stage in self.stages for op in stage.ops]
        self.window = max(stage.window for stage in self.stages)
        self.hardware = " + ".join(d.name for d in devices)
        self.gpu_layers = sum(len(stage.layers) for stage in self.stages if stage.device.kernels == "triton")

    def for_context(self, context: int) -> "Plan":
        """The context that fits is known only after planning, and some models choose their RoPE by it."""
        if self._rope_context in (None, context):
            return self
        plan = self._again(context=context)
        plan.hardware = self.hardware
        return plan

    @cached_property
    def step_costs(self) -> list[float]:
        return step_costs(self.device, self.main_type, routed=self.routes)

    def _weigh(self, ops: Sequence[Op]) -> None:
        self.routes = any(isinstance(op, FanIn) for op in ops)  # tokens to experts
        self.token_bytes, weights = weights_read(ops, 1), Counter[WeightType]()
        for matrix in (matrix for op in ops for matrix in op.matrices()):
            weights[matrix.type] += matrix.rows * matrix.width
        ((self.main_type, _),) = weights.most_common(1)

    def _choose_drafts(self, model: Decoder, rules: Sequence[str]) -> Graph | None:
        """Returns the MTP block, if that is to draft. Unasked, it does only where it can pay."""
        block, settings = model.draft_block(), self.device.settings
        self.drafts, self.draft_cost = kind_of_drafts(settings, has_block=block is not None), 0.0
        if not (block and self.drafts == "mtp"):
            return None
        draft = fuse(trace(block, model.width), rules)
        self.draft_cost = BLOCK_SLOWNESS * weights_read(draft.ops(), 1) / self.token_bytes
        if settings.spec_type == "mtp" or can_pay(self.step_costs, self.draft_cost):
            return draft
        self.drafts = "lookup"
        return None
