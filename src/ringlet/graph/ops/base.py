"""The types of values, and what every op declares."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from ringlet.graph.ops.state import StateSpec
from ringlet.quant import DType
from ringlet.weights import Matrix

ROTATED_BLOCK = 1024  # A Hadamard transform this wide tames outliers enough for one int8 scale in a row.


class RowKind(Enum):
    TOKENS = "tokens"  # all of a step's tokens, with the sequences laid end to end
    OUTPUTS = "outputs"  # the tokens that need logits


class Layout(Enum):
    """How a value lies in memory. For all but DENSE, a back end chooses the bytes and the reader's view."""

    DENSE = "dense"
    FLOAT_OPERAND = "float operand"  # the input of a matmul by float weights
    PACKED_OPERAND = "packed operand"  # the input of a matmul by quantized weights
    TWO_BIT_OPERAND = "2-bit operand"  # a rotated operand that a GPU may swizzle for its 2-bit kernel
    ROUTES = "routes"  # each token's experts and their weights

    @property
    def is_packed(self) -> bool:
        return self in (Layout.PACKED_OPERAND, Layout.TWO_BIT_OPERAND)

    @classmethod
    def for_matrix(cls, matrix: Matrix) -> "Layout":
        suits = matrix.type.has_two_bit_units and matrix.block >= ROTATED_BLOCK
        return cls.TWO_BIT_OPERAND if suits else cls.for_experts(matrix)

    @classmethod
    def for_experts(cls, matrix: Matrix) -> "Layout":
        return cls.PACKED_OPERAND if matrix.type.dtype is None else cls.FLOAT_OPERAND


class Type(NamedTuple):
    """A value is `[rows, width]`. Its place in the arena has four bytes an element, whatever its layout."""

    width: int
    layout: Layout = Layout.DENSE
    dtype: DType = DType.F32  # the type of the numbers that the value stands for
    rows: RowKind = RowKind.TOKENS

    def __str__(self) -> str:
        return f"{self.layout.value} {self.dtype} [{self.rows.value}, {self.width}]"

    def dense(self, width: int | None = None) -> "Type":
        """Return the plain fp32 type with the same rows, and by default the same width."""
        return Type(width or self.width, rows=self.rows)


class Work(NamedTuple):
    """The least that an op must do in a step. Profiles compare its time with this."""

    nbytes: float = 0
    operations: float = 0  # A multiply and an add count as two.


class BatchShape(NamedTuple):
    """The sequences of a step: for each, the tokens already in its cache, and its new ones."""

    computed: Sequence[int]
    new: Sequence[int]

    @property
    def rows(self) -> int:
        return sum(self.new)


class Op(ABC):
    """An op is a frozen dataclass with no device in it. The tracer merges equal ops on equal inputs."""

    @abstractmethod
    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        """Check the inputs' types with `expect`, and return those of the outputs."""

    def matrices(self) -> tuple[Matrix, ...]:
        """Return the weights that a back end must load for this op."""
        return ()

    def state(self) -> StateSpec | None:
        """Describe the memory that this op keeps between steps."""
        return None

    def weight_bytes(self, tokens: int) -> float:
        """Return the bytes of weights by which a step of `tokens` multiplies."""
        return 0

    def work(self, batch: BatchShape) -> Work:
        """Return the work beyond reading the inputs and writing the outputs."""
        return Work()

    def describe(self, inputs: int) -> str:
        """Name the op for `explain` and profiles, given the number of its inputs."""
        return type(self).__name__

    def expect(self, given: Sequence[Type], *wanted: Type) -> None:
        if tuple(given) != wanted:
            takes, got = (", ".join(map(str, types)) or "nothing" for types in (wanted, given))
            raise TypeError(f"{type(self).__name__} takes {takes}, not {got}")
