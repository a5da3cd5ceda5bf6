"""A linear layer: a matrix with all that a file may add to it, namely a scale, LoRA adapters and a bias."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ringlet.graph.trace import Rows, Tracer, add_bias, embed, linear, lora_scaled, scale
from ringlet.weights import Matrix


class LoraWeights(NamedTuple):
    """One LoRA adapter's two factors. Neither is rotated, even if the matrix is."""

    a: Matrix  # [rank, width]; for a table, [tokens, rank]
    b: Matrix  # [rows, rank]; for a table, [width, rank]
    adapter: int | None = None  # the index of the adapter whose scale applies, if any does

    def expand(self, low_rank: Rows) -> Rows:
        """Scale A's product, and multiply it by B. The scaling fuses with the rounding of B's input."""
        return linear(low_rank if self.adapter is None else lora_scaled(low_rank, self.adapter), self.b)


@dataclass(frozen=True, eq=False)
class Projection:
    matrix: Matrix
    scale: float = 1.0  # This multiplies the matrix's product, but not the adapters' or the bias.
    loras: tuple[LoraWeights, ...] = ()
    bias: np.ndarray | None = None

    def take(self, runs: Sequence[range]) -> Self:
        """Return the projection onto these runs of outputs, laid end to end."""

        def taken(matrix: Matrix) -> Matrix:
            return Matrix.stack(*(matrix.cut(run.start, run.stop) for run in runs))

        bias = None if self.bias is None else np.concatenate([self.bias[r.start : r.stop] for r in runs])
        loras = tuple(lora._replace(b=taken(lora.b)) for lora in self.loras)
        return replace(self, matrix=taken(self.matrix), loras=loras, bias=bias)


def halves(w: Projection) -> list[Projection]:
    """Return the projections of the first and of the last half of the input. Neither has the bias."""
    loras = [tuple(lora._replace(a=lora.a.halves()[i]) for lora in w.loras) for i in (0, 1)]
    return [Projection(half, w.scale, loras[i]) for i, half in enumerate(w.matrix.halves())]


def project_pair(left: Rows, right: Rows, w: Projection) -> Rows:
    """Project the concatenation of `left` and `right`, without forming it."""
    first, second = halves(w)
    return add_bias(project(left, first) + project(right, second), w.bias)


def project(x: Rows, w: Projection) -> Rows:
    y = scale(linear(x, w.matrix), w.scale)
    for lora in w.loras:
        y += lora.expand(linear(x, lora.a))
    return add_bias(y, w.bias)


def look_up(tokens: Tracer, table: Projection) -> Rows:
    x = scale(embed(tokens, table.matrix), table.scale)
    for lora in table.loras:
        x += lora.expand(embed(tokens, lora.a))
    return x
