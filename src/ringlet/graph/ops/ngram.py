"""The lookup of hashed n-grams in a table that is too large to load."""

from dataclasses import dataclass

import numpy as np

from ringlet.graph.ops.base import Op, Type
from ringlet.graph.ops.state import StateSpec
from ringlet.quant import Packed


@dataclass(frozen=True, eq=False)
class NgramEmbed(Op):
    """Puts side by side a row of `table` for each head. The host reads them from the file's map.

    Equal runs of heads take the last 2, 3, ... tokens. A head's row is `offset + hash % size`, and the hash
    is the XOR of each token times its multiplier. From an earlier `eos` backwards, and before the start,
    every token counts as `eos`.
    """

    cache: str
    table: Packed
    multipliers: np.ndarray  # uint64, the current token's first
    offsets: np.ndarray  # uint64, for each head
    sizes: np.ndarray
    eos: int

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs)
        return (Type(len(self.sizes) * self.table.width),)

    def state(self) -> StateSpec:
        """Describe each sequence's latest ids, which fp32 holds exactly."""
        return StateSpec(self.cache, ((len(self.multipliers) - 1,),))

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """Return `[tokens, heads]` rows for all of `ids` but the first few, which are their context."""
        grams = np.lib.stride_tricks.sliding_window_view(ids, len(self.multipliers))[:, ::-1].astype(
            np.uint64
        )
        grams[:, 1:][np.logical_or.accumulate(grams[:, 1:] == self.eos, axis=1)] = self.eos
        hashes = np.bitwise_xor.accumulate(grams * self.multipliers, axis=1)[:, 1:]
        by_head = hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1)
        return np.asarray(self.offsets + by_head % self.sizes, np.int64)
