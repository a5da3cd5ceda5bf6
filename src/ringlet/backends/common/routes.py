"""The layout in which kernels store the routes of a mixture of experts."""

from typing import NamedTuple, Self

from ringlet.graph.memory import Needs
from ringlet.graph.ops.moe import MoeDown, Router
from ringlet.quant.arrays import Array, bitcast


class Routes(NamedTuple):
    """A *pair* is a token and one of its experts. Pair `token * top_k + i` indexes the first two fields."""

    chosen: Array  # int32 experts
    weights: Array
    order: Array  # int32: the pairs, sorted by expert
    batches: Array  # int32 [batches, 3]: an expert, and the start and stop of some of its pairs in `order`

    @classmethod
    def of(cls, router: Router, place: Array) -> Self:
        """View the place of a value whose layout is `Layout.ROUTES`."""
        pairs, words = len(place) * router.top_k, bitcast(place.reshape(-1), "int32")
        chosen, weights, order = (words[i * pairs : (i + 1) * pairs] for i in range(3))
        return cls(chosen, bitcast(weights, "float32"), order, words[3 * pairs :])


def needs_of_products(op: MoeDown, rows: int, device: object) -> Needs:
    """Reserve scratch for the down projection, which keeps each pair's product there before summing."""
    return Needs(scratch=4 * rows * op.router.top_k * op.weights.height)
