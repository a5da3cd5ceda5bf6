"""A model as optimized graphs, in a pipeline stage for each device. It loads no weights."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from ringlet.backends.base import Backend, Bucket
from ringlet.config import EngineConfig
from ringlet.engine.planning.buckets import bucket_for, max_head_rows, round_up
from ringlet.engine.planning.host_experts import HostExperts, asked_layers, moe_layers
from ringlet.engine.planning.spec_costs import (
    MAX_VERIFY_ROWS,
    MTP_SLOWNESS,
    can_pay,
    spec_method,
    verify_costs,
)
from ringlet.errors import ModelError
from ringlet.graph.ir import Graph
from ringlet.graph.memory import plan_memory
from ringlet.graph.offload import Offload, inline_offloads, offload_experts
from ringlet.graph.ops.base import Op, RowKind, Type
from ringlet.graph.ops.expert_cache import CachedRoute
from ringlet.graph.ops.moe import MoeDown
from ringlet.graph.ops.pictures import InsertPictures
from ringlet.graph.ops.ssm import Shift
from ringlet.graph.trace import apply, trace
from ringlet.models import Decoder, open_model
from ringlet.quant import WeightType
from ringlet.weights import Matrix, WeightFile

if TYPE_CHECKING:
    from ringlet.engine.planning.vision import VisionPlan

MTP_STATE = "mtp.hidden"  # each sequence's last hidden state, from which the MTP block drafts
STREAMING_PAIRS = 8  # With this many tokens for each expert, a copy to the GPU should beat the CPU's matmul.


def weights_read(ops: Iterable[Op], tokens: int) -> float:
    """Return the bytes of weights by which a step of `tokens` multiplies."""
    return sum(op.weight_bytes(tokens) for op in ops)


def _matrices(ops: Iterable[Op]) -> list[Matrix]:
    return list(dict.fromkeys(matrix for op in ops for matrix in op.matrices()))


class Stage:
    """A run of layers on one back end. The first stage also has the embedding, and the last the LM head.

    `offloads` are the parts of a later stage that run here, and `mtp` is the multi-token prediction block.
    From `streams_from` prompt tokens on, the later stage runs them itself, on copies of the host's weights.
    """

    def __init__(
        self,
        backend: Backend,
        layers: range,
        backbone: Graph,
        *,
        spare_slots: int,
        head: Graph | None = None,
        mtp: Graph | None = None,
        offloads: Sequence[Graph] = (),
        streams_from: int = 0,
    ) -> None:
        self.backend, self.layers, self.backbone, self.head, self.mtp = backend, layers, backbone, head, mtp
        self.name = backend.info.name
        self.graphs, self.offloads = [backbone, head] if head else [backbone], offloads
        graphs = [graph for graph in (*self.graphs, *offloads, mtp) if graph]
        self.ops = [op for graph in graphs for op in graph.ops()]
        self.matrices = _matrices(self.ops)
        self.states = {name: state for graph in graphs for name, state in graph.states().items()}
        self.weight_bytes = sum(matrix.nbytes for matrix in self.matrices)
        paged = [state for state in self.states.values() if state.paged]
        self.page_bytes = sum(state.entry_bytes for state in paged if not state.window)
        self.swa_page_bytes = sum(state.entry_bytes for state in paged if state.window)
        self.window = max((state.window for state in paged), default=0)
        self.slot_bytes = sum(state.entry_bytes for state in self.states.values() if not state.paged)
        self.takes_pictures = any(isinstance(op, InsertPictures) for op in self.ops)  # as its last input
        self.vision: VisionPlan | None = None  # the encoder for which this device keeps memory
        self.spare_slots = spare_slots  # for the recurrent states after unverified drafts
        self.expert_caches = [op.cache for op in backbone.ops() if isinstance(op, CachedRoute)]
        self.streams_from = streams_from
        own = [op.graph for op in self.ops if isinstance(op, Offload) and streams_from]
        self.streamed = [_matrices(graph.ops()) for graph in own]  # for each layer, in the order of use
        self.staging_bytes = backend.staging_bytes(self.streamed) if own else 0
        self._streaming_backbone = inline_offloads(backbone) if own else backbone
        self._arena_sizes: dict[tuple[Graph, int], int] = {}

    def backbone_for(self, bucket: Bucket) -> Graph:
        return self._streaming_backbone if bucket.prefill >= self.streams_from else self.backbone

    @cached_property
    def free_bytes(self) -> int:
        """The device's free memory, read once so that the placement, budget and report all agree."""
        return self.backend.free_memory()

    def host_bytes(self, *, paged: bool) -> int:
        """Return the host memory for a copy of one page, or slot. Pinned pieces round up to powers of two."""
        states = (state for state in self.states.values() if state.paged == paged)
        pieces = (math.prod(shape) * state.dtype.itemsize for state in states for shape in state.shapes)
        return sum(pieces if self.backend.info.shares_host_memory else map(round_up, pieces))

    def max_entries(self, *, paged: bool) -> int:
        """Return the most pages, or slots, with which no layer's cache exceeds the largest buffer."""
        states = (state for state in self.states.values() if state.paged == paged and not state.window)
        pieces = (math.prod(shape) * state.dtype.itemsize for state in states for shape in state.shapes)
        return self.backend.info.largest_buffer // max(pieces, default=1)

    def arena_sizes(self, slots: int, prefill_tokens: int) -> dict[Graph, int]:
        """Return each graph's arena size for its largest step, in fp32 elements. Offloads share one."""
        steps = self._largest_steps(slots, prefill_tokens)
        for step in steps - self._arena_sizes.keys():
            self._arena_sizes[step] = plan_memory(*step, self.backend.needs).size
        sizes = {graph: self._arena_sizes[graph, rows] for graph, rows in steps}
        if self.streamed and self._streaming_backbone in sizes:
            sizes[self.backbone] = max(sizes[self.backbone], sizes.pop(self._streaming_backbone))
        if self.offloads:
            sizes[self.offloads[0]] = max(map(sizes.pop, self.offloads))
        return sizes

    def scratch_bytes(self, slots: int, prefill_tokens: int) -> int:
        steps = self._largest_steps(slots, prefill_tokens)
        nodes = ((node, rows) for graph, rows in steps for node in graph.schedule())
        return max(self.backend.needs(node, rows).scratch for node, rows in nodes if not node.is_view)

    def _largest_steps(self, slots: int, prefill_tokens: int) -> set[tuple[Graph, int]]:
        bucket = bucket_for(slots, prefill_tokens)
        offloaded = bucket_for(slots, min(prefill_tokens, self.streams_from // 2 or prefill_tokens)).rows
        steps = {(self.backbone_for(bucket), bucket.rows), *((graph, offloaded) for graph in self.offloads)}
        steps |= {(self.backbone, offloaded)} if self.streamed else set()
        return steps | {(self.head, max_head_rows(slots))} if self.head else steps


class Plan:
    """The stages' backbones run in turn on all of a step's tokens, and the head on those that need logits.

    Each back end `ahead` takes its count of layers, and the first also `host_experts`, or those of `config`.
    `backend` takes the other layers, the head and the vision encoder, whose plan `vision` may already be.
    """

    def __init__(
        self,
        file: WeightFile,
        backend: Backend,
        config: EngineConfig,
        *,
        ahead: Sequence[tuple[Backend, int]] = (),
        vision: "VisionPlan | None" = None,
        host_experts: HostExperts | None = None,
    ) -> None:
        self.host_experts = host_experts or HostExperts(asked_layers(file, config))
        self.file, self.backend, self.config, self._ahead = file, backend, config, ahead
        model = open_model(file, self.config.context)
        self.depth, self.vocabulary = model.depth, model.vocabulary
        self.trained_context, self.last_stage_layers = model.trained_context, model.last_stage_layers
        self.task, self.pooling, self.causal = model.task, model.pooling, model.causal
        self.rope_context = model.context if model.rope_follows_context else None

        backends = [*(each for each, _ in ahead), backend]
        runs = [range(*ends) for ends in pairwise([0, *accumulate(n for _, n in ahead), model.depth])]
        head, width = (model.pooled_head, model.width) if model.pooling else (model.head, model.hidden_width)
        self.head = backend.optimize(trace(head, Type(width, rows=RowKind.OUTPUTS)))
        traced = (self._trace(model, layers, first=i == 0) for i, layers in enumerate(runs))
        backbones = [each.optimize(graph) for each, graph in zip(backends, traced, strict=True)]
        offloads = [op.graph for graph in backbones[1:] for op in graph.ops() if isinstance(op, Offload)]
        self._weigh([op for graph in (*backbones, self.head, *offloads) for op in graph.ops()])
        if mtp := self._choose_spec_method(model):
            backbones[-1] = self._with_mtp_cache(backbones[-1], model, mtp)
        stage = partial(
            Stage, spare_slots=1 if self.spec_method else 0, streams_from=self._streams_from(offloads)
        )
        self.stages = [
            stage(backends[i], runs[i], backbones[i], offloads=() if i else offloads)
            for i in range(len(ahead))
        ]
        self.stages.append(stage(backend, runs[-1], backbones[-1], head=self.head, mtp=mtp))
        model.check_nothing_is_left()
        self.vision = self.stages[-1].vision = vision or self._plan_vision(model)
        self.ops = [op for stage in self.stages for op in stage.ops]
        self.window = max(stage.window for stage in self.stages)
        self.hardware = " + ".join(each.info.name for each in backends)
        self.gpu_layers = sum(len(stage.layers) for stage in self.stages if stage.backend.info.is_accelerator)

    def for_context(self, context: int) -> "Plan":
        """Return the plan for the context that was found to fit, by which some models choose their RoPE."""
        if self.rope_context in (None, context):
            return self
        plan = Plan(
            self.file,
            self.backend,
            replace(self.config, context=context),
            ahead=self._ahead,
            host_experts=self.host_experts,
            vision=self.vision,
        )
        plan.hardware = self.hardware
        return plan

    @property
    def prefill_sizes(self) -> tuple[int, ...]:
        """The useful prompt tokens per step, the best first. Each step copies all streamed experts."""
        stages = self.stages[-1:] if self.stages[-1].streamed else self.stages
        return min(stage.backend.info.prefill_sizes for stage in stages)

    @cached_property
    def verify_costs(self) -> list[float]:
        return verify_costs(self.backend, self.main_type, self.main_block, has_experts=self.has_experts)

    @property
    def unchunked_tokens(self) -> int:
        """The most tokens of a picture that one step must hold, because they attend to each other."""
        return self.vision.max_tokens if self.vision and self.vision.encoder.bidirectional else 0

    def _plan_vision(self, model: Decoder) -> "VisionPlan | None":
        if not (projector := self.file.projector):
            return None
        from ringlet.engine.planning.vision import VisionPlan

        vision = VisionPlan(projector, self.file, self.backend, self.config)
        if vision.projector.outputs[0].width != model.picture_planes * model.width:
            raise ModelError(f"{projector.path} has other DeepStack layers than the model; name its own.")
        return vision

    def _trace(self, model: Decoder, layers: range, *, first: bool) -> Graph:
        if first:
            return trace(lambda tokens: model.layers(model.with_pictures(model.embed(tokens)), layers))
        graph = trace(lambda x: model.layers(x, layers), model.stage_width)
        own = [layer for layer in moe_layers(self.file) if layer in layers]
        chosen = {i for i, layer in enumerate(own) if layer in self.host_experts.layers}
        cache_bytes = self.config.moe_cache_mib << 20 if self.backend.info.offloads_experts else 0
        return offload_experts(graph, chosen, self._ahead[0][0].optimize, self.backend.optimize, cache_bytes)

    def _streams_from(self, offloads: Sequence[Graph]) -> int:
        """Return the least bucket of prompt tokens that streams the host's experts, or 0 if none does."""
        ops = [op for graph in offloads for op in graph.ops()]
        if not (ops and self.host_experts.streamed and all(map(self.backend.can_stream, _matrices(ops)))):
            return 0
        router = next(op.router for op in ops if isinstance(op, MoeDown))
        tokens = round_up(STREAMING_PAIRS * router.experts // router.top_k)
        return min(max(tokens, 2 * MAX_VERIFY_ROWS), 512)

    def _weigh(self, ops: Sequence[Op]) -> None:
        self.has_experts = any(isinstance(op, MoeDown) for op in ops)
        self.token_bytes, weights = weights_read(ops, 1), Counter[tuple[WeightType, int]]()
        for matrix in (matrix for op in ops for matrix in op.matrices()):
            weights[matrix.type, matrix.block] += matrix.rows * matrix.width
        self.main_type, self.main_block = weights.most_common(1)[0][0]

    def _choose_spec_method(self, model: Decoder) -> Graph | None:
        """Return the MTP block's graph if it is to draft: when asked for, or else where it can pay."""
        block = model.mtp_block()
        self.spec_method, self.mtp_cost = spec_method(self.config, has_mtp=block is not None), 0.0
        if model.pooling:
            self.spec_method = None
        if not (block and self.spec_method == "mtp"):
            return None
        mtp = self.backend.optimize(trace(block, model.hidden_width))
        self.mtp_cost = MTP_SLOWNESS * weights_read(mtp.ops(), 1) / self.token_bytes
        if self.config.spec_type == "mtp" or can_pay(self.verify_costs, self.mtp_cost):
            return mtp
        self.spec_method = "lookup"
        return None

    def _with_mtp_cache(self, backbone: Graph, model: Decoder, mtp: Graph) -> Graph:
        """Extend the backbone as far as the MTP block's attention, so that every step fills its KV cache."""
        shift = trace(
            lambda x: apply(Shift(MTP_STATE, model.hidden_width), model.mtp_state(x)), model.hidden_width
        )
        *_, attention = (node for node in mtp.schedule() if (state := node.op.state()) and state.paged)
        extended = backbone.then(self.backend.optimize(shift)).then(mtp.up_to(attention))
        return extended.with_outputs(backbone.outputs)
