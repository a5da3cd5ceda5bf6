"""The layout in which kernels store the routes of a mixture of experts."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ringlet.backends.common.device import Device
from ringlet.graph.memory import Needs
from ringlet.graph.ops.moe import MoeDown, Router


class Routes(NamedTuple):
    """A *pair* is a token and one of its experts. Pair `token * top_k + i` indexes the first two fields."""

    chosen: Tensor  # int32 experts
    weights: Tensor
    order: Tensor  # int32: the pairs, sorted by expert
    batches: Tensor  # int32 [batches, 3]: an expert, and the start and stop of some of its pairs in `order`

    @classmethod
    def of(cls, router: Router, place: Tensor) -> Self:
        """View the place of a value whose layout is `Layout.ROUTES`."""
        pairs, words = len(place) * router.top_k, place.view(-1).view(torch.int32)
        chosen, weights, order, batches = words.tensor_split([pairs, 2 * pairs, 3 * pairs])
        return cls(chosen, weights.view(torch.float32), order, batches)


def needs_of_products(op: MoeDown, rows: int, device: Device) -> Needs:
    """Reserve scratch for the down projection, which keeps each pair's product there before summing."""
    return Needs(scratch=4 * rows * op.router.top_k * op.weights.height)
