"""The codebooks of the IQ1, IQ2 and IQ3 types. An index stands for the codes of several weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ringlet.quant.arrays import Array, astype, constant_like, flatten
from ringlet.quant.bits import unpack


@dataclass(frozen=True)
class Grid:
    source: str  # the type under which the `gguf` package has the entries
    span: int  # weights in an entry
    # Whether a plane of signs picks between the halves of the type's levels. If not, an index's top bit does.
    has_signs: bool = True

    @cached_property
    def entries(self) -> np.ndarray:
        """The codes of each entry, as uint8 `[indices, span]`."""
        from gguf import quants

        kind = getattr(quants, self.source)
        kind.init_grid()
        ranks = np.unique(kind.grid, return_inverse=True)[1].reshape(-1, self.span).astype(np.uint8)
        return ranks if self.has_signs else np.concatenate([ranks, ranks + 4])

    def expand(self, indices: Array, signs: Array | None, levels: int) -> Array:
        """Look up each weight's code."""
        codes = flatten(constant_like(self.entries, indices)[astype(indices, "int32")])
        return codes if signs is None else codes + unpack(signs, 1) * (levels // 2)
