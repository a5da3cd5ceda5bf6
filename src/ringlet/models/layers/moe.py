"""A mixture-of-experts (MoE) layer, in which each token takes a few of many feed-forward networks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ringlet.graph.ops.base import Layout
from ringlet.graph.ops.moe import MoeDown, MoeGateUp, Router, TopKRoute
from ringlet.graph.ops.view import Columns
from ringlet.graph.trace import Rows, apply, operand, swiglu
from ringlet.models.layers.decoder import Decoder
from ringlet.models.layers.linear import project
from ringlet.models.layers.tensors import Tensors
from ringlet.weights import ExpertWeights, WeightFile
from ringlet.weights.experts import SIDE_MULTIPLE


class Routing:
    """The experts that a router's logits choose for each token."""

    def __init__(self, router: Router, logits: Rows) -> None:
        self.router, self.routes = router, apply(TopKRoute(router), logits)

    def gate_up(self, x: Rows, *stacks: ExpertWeights) -> list[Rows]:
        """Return a value for each part of each stack. In each, a token's experts lie side by side."""
        parts: list[Rows] = []
        for weights in stacks:
            whole = apply(MoeGateUp(self.router, weights), _operand(x, weights), self.routes)
            width = whole.width // weights.parts
            parts += [apply(Columns(start, width), whole) for start in range(0, whole.width, width)]
        return parts

    def down(self, x: Rows, weights: ExpertWeights, shared: Sequence[Rows] = ()) -> Rows:
        """Apply the down projection. `shared` is `(gate, output)`, and adds `sigmoid(gate) * output`."""
        return apply(MoeDown(self.router, weights), _operand(x, weights), self.routes, *shared)


def _operand(x: Rows, weights: ExpertWeights) -> Rows:
    return operand(x, weights.matrix, Layout.for_experts(weights.matrix))


class MoeDecoder(Decoder):
    """A mixin that replaces the feed-forward layers by MoE. List it before the dense architecture."""

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.experts, self.top_k = self.size("expert_count"), self.size("expert_used_count")
        own_key = "expert_feed_forward_length"
        self.expert_width = self.size(own_key) if own_key in self.keys else self.ffn_width
        self.require(self.top_k <= self.experts, f"{self.top_k} experts in use, of {self.experts}")
        aligned = self.width % SIDE_MULTIPLE == self.expert_width % SIDE_MULTIPLE == 0
        shape = f"{self.expert_width} by {self.width}"
        self.require(aligned, f"experts of {shape}, not multiples of {SIDE_MULTIPLE}")

    def feed_forward(self, w: Tensors, x: Rows, gating: Callable[[Rows, Rows], Rows] = swiglu) -> Rows:
        routing = self.route(w, x)
        gate, up = routing.gate_up(x, *self.gate_and_up_experts(w))
        down = w.experts("ffn_down_exps", self.experts, self.width, self.expert_width)
        return routing.down(gating(gate, up), down, self.shared_expert(w, x))

    def route(self, w: Tensors, x: Rows) -> Routing:
        router = w.projection("ffn_gate_inp", self.experts, self.width)
        bias = np.zeros(self.experts, np.float32) if router.bias is None else router.bias
        logits = project(x, replace(router, bias=None))  # The routing kernel adds the bias, saving a launch.
        return Routing(Router(bias, self.top_k), logits)

    def gate_and_up_experts(self, w: Tensors) -> list[ExpertWeights]:
        shape = self.experts, self.expert_width, self.width
        if "ffn_gate_up_exps" in w:
            return [w.experts("ffn_gate_up_exps", *shape, parts=2)]
        return w.experts("ffn_gate_exps", *shape).joined(w.experts("ffn_up_exps", *shape))

    def shared_expert(self, w: Tensors, x: Rows) -> Sequence[Rows]:
        """Return the gate and the output of an expert that every token takes, if there is one."""
        return ()
