"""The last stages of a row-wise kernel: signs, Hadamard, and rounding into a matmul's operand."""

from dataclasses import dataclass
from enum import Enum

from torch import Tensor

from ringlet.ops.matrix import Matrix
from ringlet.weights import Rotation


class Form(Enum):
    """Who reads a value. An operand's bytes are known only to the device's kernels; references keep fp32."""

    PLAIN = "plain"
    PACKED_OPERAND = "packed operand"
    TWO_BIT_OPERAND = "2-bit operand"  # a packed one, but woven where `thin_gemm` reads it
    FLOAT_OPERAND = "float operand"

    @property
    def is_packed(self) -> bool:
        return self in (Form.PACKED_OPERAND, Form.TWO_BIT_OPERAND)

    @classmethod
    def for_matrix(cls, matrix: Matrix) -> "Form":
        return cls.TWO_BIT_OPERAND if matrix.type.has_two_bit_units else cls.for_experts(matrix)

    @classmethod
    def for_experts(cls, matrix: Matrix) -> "Form":
        return cls.PACKED_OPERAND if matrix.type.dtype is None else cls.FLOAT_OPERAND


@dataclass(frozen=True)
class Sink:
    rotation: Rotation | None = None
    inverse: bool = False
    form: Form = Form.PLAIN

    @property
    def block(self) -> int:
        return self.rotation.block if self.rotation else 1

    @property
    def regroup(self) -> tuple[int, int] | None:
        return self.rotation.regroup if self.rotation else None

    def then(self, later: "Sink") -> "Sink | None":
        """One sink that does the work of both, if there is one."""
        if self.form != Form.PLAIN or (self.rotation and later.rotation):
            return None
        return later if later.rotation else Sink(self.rotation, self.inverse, later.form)

    def reference(self, x: Tensor) -> Tensor:
        if self.rotation is None:
            return x
        return self.rotation.inverse(x) if self.inverse else self.rotation.forward(x)
