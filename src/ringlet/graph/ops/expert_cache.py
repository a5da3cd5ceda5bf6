"""A cache, on the GPU, of the experts in host memory that tokens choose most."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ringlet.graph.ops.moe import TopKRoute
from ringlet.weights import ExpertWeights

MISSING = -1


class ExpertCache:
    """One layer's cache. It starts with the first `size` experts, and changes only between steps."""

    def __init__(self, stacks: Sequence[ExpertWeights], experts: int, size: int) -> None:
        self.copies = {weights: weights.first(size) for weights in stacks}  # The GPU holds these.
        self.slots = np.where(np.arange(experts) < size, np.arange(experts), MISSING).astype(np.int32)
        self.counts = np.zeros(experts, np.float32)  # The host adds 1 whenever a token chooses an expert.


@dataclass(frozen=True)
class CachedRoute(TopKRoute):
    """Routes to the cache's `hits`, by their slots, or else to its misses. Other choices get no weight."""

    cache: ExpertCache
    hits: bool

    def describe(self, inputs: int) -> str:
        return f"{super().describe(inputs)}, {'cached' if self.hits else 'not cached'}"
