"""Where a step's tokens go."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Routes(NamedTuple):
    """As kernels keep them. Pair `token * slots + slot` indexes the first two."""

    chosen: Tensor  # int32
    weights: Tensor
    order: Tensor  # int32: the pairs, sorted by expert
    batches: Tensor  # int32 [batches, 3]: an expert, and the start and stop of some of its pairs in `order`


@dataclass(frozen=True, eq=False)
class Router:
    """A token's slots take the experts with the largest `logit + bias`, weighted by a softmax over those.

    A softmax over all experts, cut to the best and renormalised, is the same.
    """

    bias: Tensor
    slots: int

    @property
    def experts(self) -> int:
        return len(self.bias)

    @property
    def width(self) -> int:
        """Of a value that holds routes, with room for a batch for each pair and each expert."""
        return 3 * self.slots + 3 * (self.slots + self.experts)

    def share_chosen(self, tokens: int) -> float:
        """Of the experts, by so many tokens that choose at random."""
        return 1 - (1 - self.slots / self.experts) ** tokens

    def carve(self, place: Tensor) -> Routes:
        pairs, words = len(place) * self.slots, place.view(-1).view(torch.int32)
        chosen, weights, order, batches = words.tensor_split([pairs, 2 * pairs, 3 * pairs])
        return Routes(chosen, weights.view(torch.float32), order, batches)
