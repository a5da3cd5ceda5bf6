"""A vector of 32-bit words in LLVM's terms, with Python's operators, for code that emits bit tricks."""

from dataclasses import dataclass
from typing import Any, Self

from ringlet.backends.cpu.compiler.instructions import I1, I16, I32, call, vector
from ringlet.backends.cpu.compiler.values import splat
from ringlet.backends.cpu.core.isa import LANES


@dataclass(frozen=True)
class Words:
    """An LLVM vector of int32. An operator's other operand is `Words`, a Python int or an LLVM int64."""

    b: Any
    value: Any

    @classmethod
    def load(cls, b: Any, at: Any) -> Self:
        return cls(b, b.load(b.bitcast(at, vector(I32).as_pointer()), align=1))

    def _apply(self, instruction: Any, other: Any) -> "Words":
        if isinstance(other, int):
            return Words(self.b, instruction(self.value, vector(I32)(other)))
        operand = other.value if isinstance(other, Words) else splat(self.b, self.b.trunc(other, I32))
        return Words(self.b, instruction(self.value, operand))

    def __and__(self, other: Any) -> "Words":
        return self._apply(self.b.and_, other)

    def __or__(self, other: Any) -> "Words":
        return self._apply(self.b.or_, other)

    def __sub__(self, other: Any) -> "Words":
        return self._apply(self.b.sub, other)

    def __lshift__(self, other: Any) -> "Words":
        return self._apply(self.b.shl, other)

    def __rshift__(self, other: Any) -> "Words":
        return self._apply(self.b.lshr, other)

    def times_shorts(self, factor: int) -> "Words":
        """Multiply each 16-bit half separately, which x86 does twice as fast as whole words."""
        b, shorts = self.b, vector(I16, 2 * LANES)
        return Words(b, b.bitcast(b.mul(b.bitcast(self.value, shorts), shorts(factor)), vector(I32)))

    def gather(self, table: Any) -> "Words":
        """Load `table[word]` in each lane."""
        b, words = self.b, vector(I32)
        addresses = b.gep(table, [I32(0)])  # LLVM takes a vector of indices, but llvmlite refuses one.
        addresses.indices, addresses.type = [self.value], vector(table.type)
        name = f"llvm.masked.gather.v{LANES}i32.v{LANES}p0"
        return Words(b, call(b, name, words, addresses, I32(4), vector(I1)(1), words(None)))
