"""A file's tensors by name, each checked against the shape that the model expects."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from torch import Tensor

from ringlet.errors import ModelError
from ringlet.graph.projection import Delta, Projection
from ringlet.ops.experts import Bank
from ringlet.ops.matrix import Matrix
from ringlet.ops.norm import Gain
from ringlet.quant import Packed
from ringlet.weights import WeightFile


@dataclass(frozen=True)
class Tensors:
    file: WeightFile
    eps: float
    prefix: str = ""
    used: set[str] = field(default_factory=set)
    adapted: set[str] = field(default_factory=set)  # the names for which the adapters were asked

    def of_layer(self, index: int) -> "Tensors":
        return replace(self, prefix=f"blk.{index}.")

    def __contains__(self, name: str) -> bool:
        return self.has(f"{name}.weight")

    def has(self, full_name: str) -> bool:
        return self.prefix + full_name in self.file.shapes

    def projection(self, name: str, rows: int, width: int) -> Projection:
        return self._with_additions(name, self._scaled(name, rows, width))

    def projections(self, fused_name: str, rows: Mapping[str, int], width: int) -> list[Projection]:
        """Those that a file holds apart, or stacked under one name. Biases and adapters may go by either."""
        if fused_name not in self:
            return [self.projection(name, count, width) for name, count in rows.items()]
        fused = self.projection(fused_name, sum(rows.values()), width)
        parts = (fused.take([range(*ends)]) for ends in pairwise(accumulate(rows.values(), initial=0)))
        return list(map(self._with_additions, rows, parts))

    def table(self, name: str, rows: int, width: int) -> Projection:
        return replace(self._scaled(name, rows, width), deltas=self._deltas(name, rows, width))

    def row(self, name: str, width: int) -> Projection:
        """With one output. Files store it as a vector or as a matrix."""
        if len(self.file.shapes.get(f"{self.prefix}{name}.weight", ())) > 1:
            return self.projection(name, 1, width)
        return self._with_additions(name, Projection(Matrix((self._take(f"{name}.weight", (width,)),))))

    def bank(self, name: str, experts: int, rows: int, width: int, parts: int = 1) -> Bank:
        """Each expert has so many `parts` of so many `rows`."""
        shape, full_name = (experts, parts * rows), f"{self.prefix}{name}.weight"
        packed = self._take(f"{name}.weight", (*shape, width))
        self.used.add(f"{self.prefix}{name}.scale")
        scales = self.file.scales(full_name, experts).repeat_interleave(parts)
        bias = self.floats(f"{name}.bias", *shape).flatten() if self.has(f"{name}.bias") else None
        return Bank(Matrix((packed,), self.file.rotation(full_name)), scales, bias, parts, alternating=True)

    def floats(self, full_name: str, *shape: int) -> Tensor:
        return self._take(full_name, shape).dequantize().reshape(shape).clone()

    def gain(self, name: str, width: int) -> Gain:
        return Gain(self.floats(f"{name}.weight", width), self.eps)

    def _scaled(self, name: str, rows: int, width: int) -> Projection:
        packed, full_name = self._take(f"{name}.weight", (rows, width)), f"{self.prefix}{name}.weight"
        self.used.add(f"{self.prefix}{name}.scale")
        return Projection(Matrix((packed,), self.file.rotation(full_name)), self.file.scale(full_name))

    def _with_additions(self, name: str, w: Projection) -> Projection:
        if w.bias is None and self.has(f"{name}.bias"):
            w = replace(w, bias=self.floats(f"{name}.bias", w.matrix.rows))
        return replace(w, deltas=w.deltas + self._deltas(name, w.matrix.rows, w.matrix.width))

    def _deltas(self, name: str, rows: int, width: int) -> tuple[Delta, ...]:
        self.adapted.add(target := f"{self.prefix}{name}.weight")
        factors = (lora.factors(target, rows, width) for lora in self.file.adapters if target in lora.targets)
        return tuple(Delta(Matrix((down,)), Matrix((up,))) for down, up in factors)

    def _take(self, name: str, shape: tuple[int, ...]) -> Packed:
        packed = self.file.packed(name := self.prefix + name)
        if self.file.shapes[name] != shape:
            raise ModelError(
                f"{self.file.path} has {name} in the shape {self.file.shapes[name]} where its metadata "
                f"calls for {shape}; download or convert the model again."
            )
        self.used.add(name)
        return packed
