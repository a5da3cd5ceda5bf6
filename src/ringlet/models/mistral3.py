"""Ministral 3 and Devstral 2: Llama's layers, with queries that grow past the original context."""

from dataclasses import replace

from ringlet.graph.ops.attention import QueryScale
from ringlet.graph.trace import Rows
from ringlet.models.layers.decoder import MAX_WINDOW
from ringlet.models.layers.rope import yarn_magnitude
from ringlet.models.layers.tensors import Tensors
from ringlet.models.llama import Llama
from ringlet.weights import WeightFile


class Mistral3(Llama):
    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        scaling = self.keys.under("rope.scaling.")
        if scaling.text("type", "linear") == "yarn":
            growth = yarn_magnitude(scaling.number("factor", 1.0)) - 1
            divisor = 1 + scaling.number("yarn_log_multiplier", 0.0) * growth
            self.require(divisor > 0, "a negative rope.scaling.yarn_log_multiplier")
            self.rope = replace(self.rope, magnitude=self.rope.magnitude / divisor)
        rate = self.keys.number("attention.temperature_scale", 0.0)
        original = self.size("rope.scaling.original_context_length", self.trained_context)
        self.query_scale = QueryScale(rate, min(original, MAX_WINDOW)) if rate else None

    def attention(self, index: int, w: Tensors, x: Rows) -> Rows:
        return self.self_attention(w, x, self.rope, query_scale=self.query_scale)
