"""A vision encoder as optimized graphs, and the memory that the budget keeps for it. It loads no weights."""

from dataclasses import replace
from functools import cached_property

from ringlet.backends.base import Backend
from ringlet.config import EngineConfig
from ringlet.engine.planning.buckets import tile_bucket
from ringlet.graph.ir import Graph
from ringlet.graph.memory import plan_memory
from ringlet.graph.ops.state import count_pages
from ringlet.graph.trace import trace
from ringlet.models.vision import open_encoder
from ringlet.weights import WeightFile


class VisionPlan:
    """`transformer` runs on a tile's patches, and `projector` on its tokens."""

    def __init__(
        self, projector: WeightFile, model: WeightFile, backend: Backend, config: EngineConfig
    ) -> None:
        self.encoder = encoder = open_encoder(projector, model, config)
        # One tile's keys are too few to be worth quantizing, so of the KV cache's types only f32 applies.
        k, v = (name if name == "f32" else None for name in (config.cache_type_k, config.cache_type_v))
        self.backend = backend.configured(replace(backend.config, cache_type_k=k, cache_type_v=v))
        self.group = encoder.merge**2  # patches in a token
        traced = trace(encoder.transformer, 3 * encoder.patch**2, encoder.width)
        # As an output, the position embeddings stay in place for the next tile of the same size.
        self.transformer = self.backend.optimize(traced.with_outputs([*traced.outputs, traced.inputs[1]]))
        merged = (self.group * value.width for value in traced.outputs)
        self.projector = self.backend.optimize(trace(encoder.projector, *merged))
        encoder.check_nothing_is_left()
        ops = [*self.transformer.ops(), *self.projector.ops()]
        self.matrices = list(dict.fromkeys(matrix for op in ops for matrix in op.matrices()))
        self.weight_bytes = sum(matrix.nbytes for matrix in self.matrices)
        self.max_tokens = encoder.processor.max_tokens
        largest = tile_bucket(min(self.max_tokens, config.context or self.max_tokens))
        self.max_rows: dict[Graph, int] = {self.transformer: largest * self.group, self.projector: largest}
        self.pages = count_pages(largest * self.group)

    @cached_property
    def arena_sizes(self) -> dict[Graph, int]:
        """Each graph's arena for the largest tile, in fp32 elements."""
        return {
            graph: plan_memory(graph, rows, self.backend.needs).size for graph, rows in self.max_rows.items()
        }

    @cached_property
    def scratch_bytes(self) -> int:
        nodes = ((node, rows) for graph, rows in self.max_rows.items() for node in graph.schedule())
        return max(self.backend.needs(node, rows).scratch for node, rows in nodes if not node.is_view)

    @cached_property
    def working_bytes(self) -> int:
        cache = sum(self.pages * state.entry_bytes for state in self.transformer.states().values())
        return 4 * sum(self.arena_sizes.values()) + self.scratch_bytes + cache
