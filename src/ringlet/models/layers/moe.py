"""A mixture-of-experts (MoE) layer, in which each token takes a few of many feed-forward networks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ringlet.graph.ops.base import Layout
from ringlet.graph.ops.moe import MoeDown, MoeGateUp, Router, TopKRoute
from ringlet.graph.ops.view import Columns
from ringlet.graph.trace import Rows, apply, operand, swiglu
from ringlet.models.layers.decoder import Decoder
from ringlet.models.layers.linear import Projection, project
from ringlet.models.layers.tensors import Tensors
from ringlet.weights import ExpertWeights, WeightFile
from ringlet.weights.experts import SIDE_MULTIPLE

SOFTMAX, SIGMOID = 1, 2  # the values of `expert_gating_func`


class Routing:
    """The experts that a router's logits choose for each token."""

    def __init__(self, router: Router, logits: Rows) -> None:
        self.router, self.routes = router, apply(TopKRoute(router), logits)
        self._after_gate_up = False

    def gate_up(self, x: Rows, *stacks: ExpertWeights) -> list[Rows]:
        """Return a value for each part of each stack. In each, a token's experts lie side by side."""
        parts: list[Rows] = []
        for weights in stacks:
            whole = apply(MoeGateUp(self.router, weights), _operand(x, weights), self.routes)
            width = whole.width // weights.parts
            parts += [apply(Columns(start, width), whole) for start in range(0, whole.width, width)]
        self._after_gate_up = True
        return parts

    def down(self, x: Rows, weights: ExpertWeights, shared: Sequence[Rows] = ()) -> Rows:
        """Apply the down projection. If `gate_up` has been called, `x` must be computed from its results.

        `shared` is a shared expert's output, after its gate if it has one.
        """
        op = MoeDown(self.router, weights, self._after_gate_up)
        return apply(op, _operand(x, weights), self.routes, *shared)


def _operand(x: Rows, weights: ExpertWeights) -> Rows:
    return operand(x, weights.matrix, Layout.for_experts(weights.matrix))


class MoeDecoder(Decoder):
    """A mixin that replaces the feed-forward layers by MoE. List it before the dense architecture."""

    default_gating = SOFTMAX  # These two apply to a file that lacks their keys.
    default_renormalize = True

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
        return self.mix_experts(w, x, self.route(w, x), gating)

    def mix_experts(
        self, w: Tensors, x: Rows, routing: Routing, gating: Callable[[Rows, Rows], Rows]
    ) -> Rows:
        gate, up = routing.gate_up(x, *self.gate_and_up_experts(w))
        down = w.experts("ffn_down_exps", self.experts, self.width, self.expert_width)
        return routing.down(gating(gate, up), down, self.shared_expert(w, x))

    def route(self, w: Tensors, x: Rows, router: Projection | None = None) -> Routing:
        router = router or w.projection("ffn_gate_inp", self.experts, self.width)
        bias = np.zeros(self.experts, np.float32) if router.bias is None else router.bias
        logits = project(x, replace(router, bias=None))  # The routing kernel adds the bias, saving a launch.
        return Routing(self.read_router(w, bias), logits)

    def read_router(self, w: Tensors, bias: np.ndarray) -> Router:
        keys, experts = self.keys, len(bias)
        gating = keys.integer("expert_gating_func", 0) or self.default_gating
        self.require(gating in (SOFTMAX, SIGMOID), f"{gating} for expert_gating_func")
        groups = keys.integer("expert_group_count", 0) or 1
        used = self.size("expert_group_used_count") if groups != 1 else 1
        whole = 0 < used <= groups and experts % groups == 0 and (groups == 1 or experts >= 2 * groups)
        self.require(whole and self.top_k <= experts // groups * used, f"{used} of {groups} expert groups")
        return Router(
            bias, self.top_k, sigmoid=gating == SIGMOID, groups=groups, groups_used=used,
            selection_bias=w.floats("exp_probs_b.bias", experts) if w.has("exp_probs_b.bias") else None,
            renormalize=keys.flag("expert_weights_norm", self.default_renormalize),
            scale=keys.number("expert_weights_scale", 0.0) or 1.0,
        )  # fmt: skip

    def gate_and_up_experts(self, w: Tensors) -> list[ExpertWeights]:
        shape = self.experts, self.expert_width, self.width
        if "ffn_gate_up_exps" in w:
            return [w.experts("ffn_gate_up_exps", *shape, parts=2)]
        return w.experts("ffn_gate_exps", *shape).joined(w.experts("ffn_up_exps", *shape))

    def shared_expert(self, w: Tensors, x: Rows) -> Sequence[Rows]:
        """Return the gate, if it has one, and the output of the expert that every token takes, if any."""
        if not (inner := self.shared_width):
            return ()
        gate, up = (project(x, w.projection(f"ffn_{n}_shexp", inner, self.width)) for n in ("gate", "up"))
        return [project(swiglu(gate, up), w.projection("ffn_down_shexp", self.width, inner))]

    @property
    def shared_width(self) -> int:
        """The shared expert's width, or 0 if there is none."""
        return 0


class DeepSeekMoeDecoder(MoeDecoder):
    """MoE as DeepSeek and GLM have it: dense layers come first, and shared experts are counted."""

    default_renormalize = False

    def feed_forward(self, w: Tensors, x: Rows, gating: Callable[[Rows, Rows], Rows] = swiglu) -> Rows:
        is_dense = "ffn_gate_inp" not in w
        return self.dense_feed_forward(w, x, gating) if is_dense else super().feed_forward(w, x, gating)

    @property
    def shared_width(self) -> int:
        return self.expert_width * self.keys.integer("expert_shared_count", 0)
