"""A weight matrix as the file holds it, before a back end has repacked it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ringlet.quant import Packed, WeightType
from ringlet.weights.rotation import Rotation


@dataclass(frozen=True, eq=False)
class Matrix:
    """Runs of rows of one type and width, stacked. Cutting and stacking copy nothing."""

    pieces: tuple[Packed, ...]
    rotation: Rotation | None = None

    @property
    def type(self) -> WeightType:
        return self.pieces[0].type

    @property
    def width(self) -> int:
        return self.pieces[0].width

    @property
    def block(self) -> int:
        """The size of its rotation's Hadamard blocks, or 1 if it is not rotated."""
        return self.rotation.block if self.rotation else 1

    @cached_property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    def __str__(self) -> str:
        return f"{self.type.name} [{self.rows}, {self.width}]"

    def cut(self, start: int, stop: int) -> Self:
        kept, first = [], 0
        for piece in self.pieces:
            if start < first + piece.rows and stop > first:
                kept.append(piece[max(start - first, 0) : stop - first])
            first += piece.rows
        return type(self)(tuple(kept), self.rotation)

    def halves(self) -> list[Self]:
        """Split an unrotated matrix into its first and its last columns, each of whole blocks."""
        cut = ([Packed(piece.type, half) for half in np.hsplit(piece.blocks, 2)] for piece in self.pieces)
        return [type(self)(pieces) for pieces in zip(*cut, strict=True)]

    @classmethod
    def stack(cls, *matrices: Self) -> Self:
        return cls(tuple(piece for matrix in matrices for piece in matrix.pieces), matrices[0].rotation)
