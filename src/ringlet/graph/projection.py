"""A matrix with all that a file may add to it: a scale, low-rank deltas and a bias."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ringlet.graph.trace import Rows, Tape, add_bias, embed, linear, scale
from ringlet.ops.matrix import Matrix


class Delta(NamedTuple):
    """One adapter's two factors. Neither is rotated, whatever the matrix is."""

    down: Matrix  # [rank, width]; for a table, [tokens, rank]
    up: Matrix  # [rows, rank]; for a table, [width, rank]


@dataclass(frozen=True, eq=False)
class Projection:
    matrix: Matrix
    scale: float = 1.0  # of the matrix alone
    deltas: tuple[Delta, ...] = ()
    bias: Tensor | None = None

    def take(self, runs: Sequence[range]) -> Self:
        """These runs of its outputs, end to end."""

        def taken(matrix: Matrix) -> Matrix:
            return Matrix.stack(*(matrix.cut(run.start, run.stop) for run in runs))

        bias = None if self.bias is None else torch.cat([self.bias[run.start : run.stop] for run in runs])
        deltas = tuple(Delta(down, taken(up)) for down, up in self.deltas)
        return replace(self, matrix=taken(self.matrix), deltas=deltas, bias=bias)


def project_pair(left: Rows, right: Rows, w: Projection) -> Rows:
    """Of two values side by side."""
    first, second = (
        Projection(half, w.scale, tuple(Delta(down.halves()[i], up) for down, up in w.deltas))
        for i, half in enumerate(w.matrix.halves())
    )
    return add_bias(project(left, first) + project(right, second), w.bias)


def project(x: Rows, w: Projection) -> Rows:
    y = scale(linear(x, w.matrix), w.scale)
    for down, up in w.deltas:
        y += linear(linear(x, down), up)
    return add_bias(y, w.bias)


def look_up(tokens: Tape, table: Projection) -> Rows:
    x = scale(embed(tokens, table.matrix), table.scale)
    for down, up in table.deltas:
        x += linear(embed(tokens, down), up)
    return x
