"""What differs between instruction sets: the int8 dot product, table lookup and the fp16 conversions."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ringlet.backends.cpu.core.isa import ISA, LANES, Isa

SDOT = "llvm.aarch64.neon.sdot.v4i32.v16i8"
PMADDUBSW = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}  # by lanes
PMADDWD = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()

# Each pair is a vector of unsigned codes, and the vector of signed activations that it multiplies.
Pairs = Sequence[tuple[Any, Any]]


def vector(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [x.type for x in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def shuffle(b: Any, first: Any, second: Any, picks: Sequence[int]) -> Any:
    return b.shuffle_vector(first, second, vector(I32, len(picks))(list(picks)))


def _cut(b: Any, picks: Sequence[int], x: Any) -> Any:
    return shuffle(b, x, x, picks)


def _as(b: Any, x: Any, element: Any) -> Any:
    return b.bitcast(x, vector(element, x.type.count * x.type.element.width // element.width))


def _vnni(b: Any, total: Any, pairs: Pairs, bits: int) -> Any:
    for codes, x in pairs:
        total = call(b, f"llvm.x86.avx512.vpdpbusd.{32 * total.type.count}", total.type, total, codes, x)
    return total


def _pmadd(b: Any, total: Any, pairs: Pairs, bits: int) -> Any:
    """Multiply by `pmaddubsw`, summing in 16 bits for as long as codes of `bits` bits cannot overflow."""
    lanes = total.type.count
    shorts, safe = vector(I16, 2 * lanes), 32767 // (2 * 127 * (2**bits - 1))
    products = [call(b, PMADDUBSW[lanes], shorts, _as(b, c, I8), _as(b, x, I8)) for c, x in pairs]
    for first in range(0, len(products), safe):
        some = reduce(b.add, products[first : first + safe])
        total = b.add(total, call(b, PMADDWD[lanes], total.type, some, shorts(1)))
    return total


def _arm(b: Any, total: Any, pairs: Pairs, bits: int) -> Any:
    for codes, x in pairs:
        total = call(b, SDOT, total.type, total, _as(b, codes, I8), _as(b, x, I8))
    return total


def _portable(b: Any, total: Any, pairs: Pairs, bits: int) -> Any:
    """Multiply even and odd bytes separately, in the 16-bit lanes that every vector unit has."""
    for pair in pairs:
        codes, x = (_as(b, words, I16) for words in pair)
        eight = codes.type(8)
        even = b.mul(b.and_(codes, codes.type(255)), b.ashr(b.shl(x, eight), eight))
        sums = _as(b, b.add(even, b.mul(b.lshr(codes, eight), b.ashr(x, eight))), I32)
        sixteen = total.type(16)
        total = b.add(total, b.add(b.ashr(sums, sixteen), b.ashr(b.shl(sums, sixteen), sixteen)))
    return total


MULTIPLY = {"vnni": _vnni, "pmadd": _pmadd, "arm": _arm, "portable": _portable}


class Instructions(Isa):
    def _by_registers(self, b: Any, emit: Callable[[Callable[[Any], Any]], Any]) -> Any:
        """Call `emit(cut)` for each register and join the results. `cut` takes that register of a vector."""
        firsts = range(0, LANES, self.lanes)
        registers = [emit(partial(_cut, b, range(first, first + self.lanes))) for first in firsts]
        while len(registers) > 1:
            halves = zip(registers[::2], registers[1::2], strict=True)
            registers = [shuffle(b, x, y, range(2 * x.type.count)) for x, y in halves]
        return registers[0]

    def dot(self, b: Any, pairs: Pairs, bits: int) -> Any:
        """Emit each lane's dot product, summed over its four bytes and over the pairs."""
        if bits > self.max_bits:
            words = vector(I32)
            low = [(b.and_(c, words(0x0F0F0F0F)), x) for c, x in pairs]
            high = [(b.and_(b.lshr(c, words(4)), words(0x0F0F0F0F)), x) for c, x in pairs]
            return b.add(self.dot(b, low, 4), b.shl(self.dot(b, high, 4), words(4)))
        zero, multiply = vector(I32, self.lanes)(0), MULTIPLY[self.multiply]
        return self._by_registers(
            b, lambda cut: multiply(b, zero, [(cut(codes), cut(x)) for codes, x in pairs], bits)
        )

    def look_up(self, b: Any, table: Sequence[int], words: Any) -> Any:
        """Emit `table[byte]` for each byte. The table has 8 or 16 entries."""
        if (name := self.byte_shuffle) is None:
            codes = _as(b, words, I8)
            choices = [codes.type(entry) for entry in table]
            for bit in range(len(table).bit_length() - 1):
                clear = b.icmp_unsigned("==", b.and_(codes, codes.type(1 << bit)), codes.type(0))
                choices = [b.select(clear, *pair) for pair in zip(choices[::2], choices[1::2], strict=True)]
            return _as(b, choices[0], I32)
        entries = vector(I8, 4 * self.lanes)([*table] * (4 * self.lanes // len(table)))
        return self._by_registers(
            b, lambda cut: _as(b, call(b, name, entries.type, entries, _as(b, cut(words), I8)), I32)
        )

    def widen_halves(self, b: Any, halves: Any) -> Any:
        if self.has_halves:
            return b.fpext(b.bitcast(halves, vector(F16)), vector(F32))
        words, floats = vector(I32), vector(F32)
        bits = b.zext(halves, words)
        size = b.shl(b.and_(bits, words(0x7FFF)), words(13))
        finite = b.bitcast(b.fmul(b.bitcast(size, floats), floats(2.0**112)), words)
        size = b.select(b.icmp_signed("<", size, words(0x7C00 << 13)), finite, b.or_(size, words(0xFF << 23)))
        return b.bitcast(b.or_(size, b.shl(b.lshr(bits, words(15)), words(31))), floats)

    def narrow_halves(self, b: Any, x: Any) -> Any:
        if self.has_halves:
            return b.bitcast(b.fptrunc(x, vector(F16)), vector(I16))
        words, floats = vector(I32), vector(F32)
        bits = b.bitcast(x, words)
        size = b.and_(bits, words(0x7FFFFFFF))
        # Adding 0.5 makes the hardware round the values that are subnormal in fp16.
        subnormal = b.sub(b.bitcast(b.fadd(b.bitcast(size, floats), floats(0.5)), words), words(126 << 23))
        half = drop_bits(b, b.sub(size, words(112 << 23)), 13)
        for test, bound, instead in (
            ("<", 113 << 23, subnormal),
            (">=", 143 << 23, words(0x7C00)),
            (">", 0xFF << 23, words(0x7E00)),
        ):
            half = b.select(b.icmp_signed(test, size, words(bound)), instead, half)
        return b.trunc(b.or_(half, b.shl(b.lshr(bits, words(31)), words(15))), vector(I16))


def drop_bits(b: Any, words: Any, count: int) -> Any:
    """Shift right by `count` bits, rounding to nearest with ties to even."""
    odd = b.and_(b.lshr(words, words.type(count)), words.type(1))
    return b.lshr(b.add(b.add(words, odd), words.type(2 ** (count - 1) - 1)), words.type(count))


INSTRUCTIONS = Instructions(*ISA)
