"""Moves the experts that tokens choose most into the GPU's expert caches, between steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ringlet.backends.base import Backend
from ringlet.graph.ops.expert_cache import MISSING, ExpertCache
from ringlet.quant import Packed

PERIOD = 32  # steps from one round of swaps to the next
DECAY = 0.95  # the factor on all counts after a round
MAX_ROUND_BYTES = 512 << 20  # This bounds the pause that a round puts between two tokens.
# An expert must be chosen this much more than the one that it evicts, or chance would cause swaps.
LEAD_FACTOR, LEAD_COUNT = 1.5, 5


def choose_swaps(cache: ExpertCache) -> tuple[np.ndarray, np.ndarray]:
    """Return the experts to admit, the most chosen first, and those to evict for them."""
    by_count = np.argsort(cache.counts, kind="stable")
    is_cached = cache.slots[by_count] != MISSING
    count = min(is_cached.sum(), (~is_cached).sum())
    hot, cold = by_count[~is_cached][::-1][:count], by_count[is_cached][:count]
    pays = cache.counts[hot] > LEAD_FACTOR * cache.counts[cold] + LEAD_COUNT
    return hot[pays], cold[pays]


class ExpertCaches:
    def __init__(self, caches: Sequence[ExpertCache], backend: Backend, store: Any) -> None:
        self._caches, self._backend, self._store = list(caches), backend, store
        self._steps = 0

    def before_step(self) -> bool:
        """Swap experts if a round is due, and return whether any was read from the file."""
        self._steps += 1
        if self._steps % PERIOD:
            return False
        nbytes = 0
        for cache in tuple(self._caches):
            if nbytes < MAX_ROUND_BYTES:  # The next round begins with the layers that this one left.
                nbytes += self.swap(cache, *choose_swaps(cache))
                self._caches.append(self._caches.pop(0))
            cache.counts *= DECAY
        return nbytes > 0

    def swap(self, cache: ExpertCache, admitted: np.ndarray, evicted: np.ndarray) -> int:
        """Give each admitted expert the slot of an evicted one, and return the bytes copied."""
        if not len(admitted):
            return 0
        slots, nbytes = cache.slots[evicted], 0
        for weights, copy in cache.copies.items():
            sources, targets, height = weights.slabs(admitted), copy.slabs(slots), weights.height
            slabs = (weights.matrix.cut(slab * height, (slab + 1) * height) for slab in sources)
            blocks = np.concatenate([piece.blocks for slab in slabs for piece in slab.pieces])
            rows, nbytes = copy.rows(targets), nbytes + blocks.nbytes
            self._backend.replace_rows(self._store, copy.matrix, rows, Packed(copy.matrix.type, blocks))
            self._write(copy.scales, targets, weights.scales[sources])
            if copy.bias is not None and weights.bias is not None:
                self._write(copy.bias, rows, weights.bias[weights.rows(sources)])
        cache.slots[evicted] = MISSING
        self._write(cache.slots, admitted, slots)
        return nbytes

    def _write(self, constant: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        constant[indices] = values
        self._backend.upload(constant, self._store.constant(constant))
