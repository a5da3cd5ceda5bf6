"""The codebooks of the IQ1, IQ2 and IQ3 types. An index stands for the codes of several weights."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ringlet.quant.bits import unpack


@dataclass(frozen=True)
class Grid:
    source: str  # the type under which the `gguf` package has the entries
    span: int  # weights in an entry
    # Whether a plane of signs picks between the halves of the type's levels. If not, an index's top bit does.
    has_signs: bool = True

    @cached_property
    def entries(self) -> Tensor:
        """uint8 [indices, span]"""
        from gguf import quants

        kind = getattr(quants, self.source)
        kind.init_grid()
        values = torch.from_numpy(kind.grid).view(-1, self.span)
        ranks = values.unique(return_inverse=True)[1].byte()
        return ranks if self.has_signs else torch.cat([ranks, ranks + 4])

    def expand(self, indices: Tensor, signs: Tensor | None, levels: int) -> Tensor:
        """Each weight's code."""
        codes = self.entries.to(indices.device)[indices.int()].flatten(-2)
        return codes if signs is None else codes + unpack(signs, 1) * (levels // 2)
