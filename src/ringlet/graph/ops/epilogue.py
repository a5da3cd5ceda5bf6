"""The epilogue of a row-wise kernel: signs, a Hadamard transform, and rounding into a matmul's operand.

So a matmul's input is quantized by the kernel that computes it, and needs no launch of its own.
"""

from dataclasses import dataclass

from ringlet.graph.ops.base import Layout, Type
from ringlet.weights import Rotation


@dataclass(frozen=True)
class Epilogue:
    rotation: Rotation | None = None
    inverse: bool = False
    layout: Layout = Layout.DENSE

    @property
    def block(self) -> int:
        return self.rotation.block if self.rotation else 1

    @property
    def regroup(self) -> tuple[int, int] | None:
        return self.rotation.regroup if self.rotation else None

    def then(self, later: "Epilogue") -> "Epilogue | None":
        """Return one epilogue that does the work of both, if there is one."""
        if self.layout != Layout.DENSE or (self.rotation and later.rotation):
            return None
        return later if later.rotation else Epilogue(self.rotation, self.inverse, later.layout)

    def infer(self, x: Type) -> Type:
        if x.width % self.block:
            raise TypeError(f"A Hadamard transform on blocks of {self.block} cannot take {x}")
        return x._replace(layout=self.layout)

    def __str__(self) -> str:
        stages = ["regroup"] * bool(self.regroup) + [f"hadamard {self.block}"] * bool(self.rotation)
        return " + ".join(stages + [self.layout.value] * (self.layout != Layout.DENSE))
