"""A file's tensors by name, each checked against the shape that the model expects."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import numpy as np

from ringlet.errors import ModelError
from ringlet.graph.ops.norm import RMSNormWeight
from ringlet.models.layers.linear import LoraWeights, Projection
from ringlet.quant import Packed
from ringlet.weights import ExpertWeights, Matrix, WeightFile


@dataclass(frozen=True)
class Tensors:
    file: WeightFile
    eps: float
    prefix: str = ""
    used: set[str] = field(default_factory=set)
    adapted: set[str] = field(default_factory=set)  # the names for which the adapters were asked

    def of_layer(self, index: int) -> "Tensors":
        return replace(self, prefix=f"blk.{index}.")

    @property
    def layer(self) -> int:
        return int(self.prefix.split(".")[1])

    def __contains__(self, name: str) -> bool:
        return self.has(f"{name}.weight")

    def has(self, full_name: str) -> bool:
        return self.prefix + full_name in self.file.shapes

    def projection(self, name: str, rows: int, width: int) -> Projection:
        return self._with_additions(name, self._scaled(name, rows, width))

    def projections(self, fused_name: str, rows: Mapping[str, int], width: int) -> list[Projection]:
        """Read projections that a file holds apart or fused. Biases and adapters may use either name."""
        if fused_name not in self:
            return [self.projection(name, count, width) for name, count in rows.items()]
        fused = self.projection(fused_name, sum(rows.values()), width)
        parts = (fused.take([range(*ends)]) for ends in pairwise(accumulate(rows.values(), initial=0)))
        return list(map(self._with_additions, rows, parts))

    def unscaled(self, name: str, rows: int, width: int) -> Projection:
        """Read a projection whose `scale` tensor means something else than a factor on its product."""
        packed, full_name = self._take(f"{name}.weight", (rows, width)), f"{self.prefix}{name}.weight"
        return self._with_additions(name, Projection(Matrix((packed,), self.file.rotation(full_name))))

    def skip(self, *names: str) -> None:
        """Accept tensors that a file may hold and that the model never reads."""
        self.used.update(f"{self.prefix}{name}.{kind}" for name in names for kind in ("weight", "scale"))

    def table(self, name: str, rows: int, width: int) -> Projection:
        return replace(self._scaled(name, rows, width), loras=self.loras(name, rows, width))

    def row(self, name: str, width: int) -> Projection:
        """Read a projection with one output, which files store as a vector or as a matrix."""
        if len(self.file.shapes.get(f"{self.prefix}{name}.weight", ())) > 1:
            return self.projection(name, 1, width)
        return self._with_additions(name, Projection(Matrix((self._take(f"{name}.weight", (width,)),))))

    def experts(self, name: str, experts: int, rows: int, width: int, parts: int = 1) -> ExpertWeights:
        """Read the stacked experts of a projection. Each has `parts` matrices of `[rows, width]`."""
        shape, full_name = (experts, parts * rows), f"{self.prefix}{name}.weight"
        packed = self._take(f"{name}.weight", (*shape, width))
        self.used.add(f"{self.prefix}{name}.scale")
        scales = self.file.scales(full_name, experts).repeat(parts)
        bias = self.floats(f"{name}.bias", *shape).flatten() if self.has(f"{name}.bias") else None
        matrix = Matrix((packed,), self.file.rotation(full_name))
        return ExpertWeights(matrix, scales, bias, parts, alternating=True)

    def stack(self, name: str, count: int, rows: int, width: int) -> Matrix:
        """Read `count` plain matrices of `[rows, width]` as one."""
        return Matrix((self._take(f"{name}.weight", (count, rows, width)),))

    def floats(self, full_name: str, *shape: int) -> np.ndarray:
        return np.array(self._take(full_name, shape).dequantize()).reshape(shape)

    def gain(self, name: str, width: int) -> RMSNormWeight:
        return RMSNormWeight(self.floats(f"{name}.weight", width), self.eps)

    def _scaled(self, name: str, rows: int, width: int) -> Projection:
        packed, full_name = self._take(f"{name}.weight", (rows, width)), f"{self.prefix}{name}.weight"
        self.used.add(f"{self.prefix}{name}.scale")
        return Projection(Matrix((packed,), self.file.rotation(full_name)), self.file.scale(full_name))

    def _with_additions(self, name: str, w: Projection) -> Projection:
        if w.bias is None and self.has(f"{name}.bias"):
            w = replace(w, bias=self.floats(f"{name}.bias", w.matrix.rows))
        return replace(w, loras=w.loras + self.loras(name, w.matrix.rows, w.matrix.width))

    def loras(self, name: str, rows: int, width: int) -> tuple[LoraWeights, ...]:
        self.adapted.add(target := f"{self.prefix}{name}.weight")
        adapters = enumerate(self.file.adapters)
        factors = {i: each.factors(target, rows, width) for i, each in adapters if target in each.targets}
        return tuple(LoraWeights(Matrix((a,)), Matrix((b,)), i) for i, (a, b) in factors.items())

    def _take(self, name: str, shape: tuple[int, ...]) -> Packed:
        packed = self.file.packed(name := self.prefix + name)
        if self.file.shapes[name] != shape:
            raise ModelError(
                f"{self.file.path} has {name} in the shape {self.file.shapes[name]} where its metadata "
                f"calls for {shape}; download or convert the model again."
            )
        self.used.add(name)
        return packed
