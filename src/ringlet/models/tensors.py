"""A file's tensors by name, each checked against the shape that the model expects."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from torch import Tensor

from ringlet.errors import ModelError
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

    def of_layer(self, index: int) -> "Tensors":
        return replace(self, prefix=f"blk.{index}.")

    def __contains__(self, name: str) -> bool:
        return f"{self.prefix}{name}.weight" in self.file.shapes

    def matrix(self, name: str, rows: int, width: int) -> Matrix:
        packed = self._take(f"{name}.weight", (rows, width))
        return Matrix((packed,), self.file.rotation(f"{self.prefix}{name}.weight"))

    def matrices(self, fused_name: str, rows: Mapping[str, int], width: int) -> list[Matrix]:
        """Matrices that a file holds apart, or stacked under one name."""
        if fused_name not in self:
            return [self.matrix(name, count, width) for name, count in rows.items()]
        fused = self.matrix(fused_name, sum(rows.values()), width)
        return [fused.cut(start, stop) for start, stop in pairwise(accumulate(rows.values(), initial=0))]

    def floats(self, full_name: str, *shape: int) -> Tensor:
        return self._take(full_name, shape).dequantize().reshape(shape).clone()

    def gain(self, name: str, width: int) -> Gain:
        return Gain(self.floats(f"{name}.weight", width), self.eps)

    def _take(self, name: str, shape: tuple[int, ...]) -> Packed:
        packed = self.file.packed(name := self.prefix + name)
        if self.file.shapes[name] != shape:
            raise ModelError(
                f"{self.file.path} has {name} in the shape {self.file.shapes[name]} where its metadata "
                f"calls for {shape}; download or convert the model again."
            )
        self.used.add(name)
        return packed
