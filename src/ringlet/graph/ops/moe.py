"""A mixture of experts (MoE): routing, the gate and up projections, and the down projection.

A token's `top_k` experts lie side by side in its row. So between the two matmuls they are one wide
feed-forward layer, which the dense kernels serve.
"""

from dataclasses import dataclass

import numpy as np

from ringlet.graph.ops.base import BatchShape, Layout, Op, Type, Work
from ringlet.quant import DType
from ringlet.weights import ExpertWeights, Matrix

TINY_SUM = 1e-20  # This joins the sum of the chosen scores, which may all have underflowed.


@dataclass(frozen=True, eq=False)
class Router:
    """An expert's score is the softmax, or the sigmoid, of `logit + bias`. Each token takes the `top_k`
    experts with the largest `score + selection_bias`, and weights them by their scores.

    With `groups`, the experts form that many runs, each rated by the sum of its best two. A token chooses
    only among the best `groups_used` runs.
    """

    bias: np.ndarray
    top_k: int
    sigmoid: bool = False
    selection_bias: np.ndarray | None = None
    groups: int = 1
    groups_used: int = 1
    renormalize: bool = True  # If true, the chosen scores are divided by their sum.
    scale: float = 1.0  # the last factor on the weights

    @property
    def experts(self) -> int:
        return len(self.bias)

    @property
    def is_plain(self) -> bool:
        """Whether the weights are a softmax over the largest logits, so that no other score is needed."""
        steered = self.selection_bias is not None or self.groups > 1
        return self.renormalize and self.scale == 1 and not (self.sigmoid or steered)

    def routes(self, like: Type) -> Type:
        """Return the routes' type, with room for one batch per token-expert pair, plus one per expert."""
        return Type(3 * self.top_k + 3 * (self.top_k + self.experts), Layout.ROUTES, DType.I32, like.rows)

    def share_chosen(self, tokens: int) -> float:
        """Return the share of the experts that `tokens` reach, if they choose at random."""
        return 1 - (1 - self.top_k / self.experts) ** tokens


@dataclass(frozen=True)
class TopKRoute(Op):
    """Turns a router's logits into the routes that both matmuls follow."""

    router: Router

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, inputs[0].dense(self.router.experts))
        return (self.router.routes(inputs[0]),)

    def work(self, batch: BatchShape) -> Work:
        return Work(8 * batch.rows * self.router.top_k)

    def describe(self, inputs: int) -> str:
        return f"route to {self.router.top_k} of {self.router.experts} experts"


@dataclass(frozen=True)
class MoeMatmul(Op):
    """The base of both matmuls, whose first two inputs are an operand and the routes."""

    router: Router
    weights: ExpertWeights

    def operand(self, like: Type, copies: int) -> Type:
        matrix = self.weights.matrix
        return like.dense(copies * matrix.width)._replace(layout=Layout.for_experts(matrix))

    def matrices(self) -> tuple[Matrix, ...]:
        return (self.weights.matrix,)

    def weight_bytes(self, tokens: int) -> float:
        return self.weights.matrix.nbytes * self.router.share_chosen(tokens)

    def work(self, batch: BatchShape) -> Work:
        products = batch.rows * self.router.top_k * self.weights.parts * self.weights.height
        return Work(self.weight_bytes(batch.rows), 2 * products * self.weights.matrix.width)

    def describe(self, inputs: int) -> str:
        w = self.weights
        shape = f"{self.router.experts}, {w.parts * w.height}, {w.matrix.width}"
        return f"experts {w.matrix.type.name} [{shape}]{' + shared' * (inputs > 2)}"


class MoeGateUp(MoeMatmul):
    """Multiplies each token by its experts. A row of the output is `[parts, top_k, height]`."""

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        x = inputs[0]
        self.expect(inputs, self.operand(x, 1), self.router.routes(x))
        return (x.dense(self.weights.parts * self.router.top_k * self.weights.height),)


@dataclass(frozen=True)
class MoeDown(MoeMatmul):
    """Multiplies rows of `[top_k, width]` by their experts, and sums the products by the routes' weights.

    A shared expert's output may come last, and is added. A gate of one column may come before it, and then
    its sigmoid multiplies that output.
    """

    after_gate_up: bool = False  # If true, the rows come from a `MoeGateUp` that has read the same routes.

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        x = inputs[0]
        out = x.dense(self.weights.height)
        shared = [x.dense(1)] * (len(inputs) > 3) + [out] * (len(inputs) > 2)
        self.expect(inputs, self.operand(x, self.router.top_k), self.router.routes(x), *shared)
        return (out,)
