"""What differs between instruction sets: the int8 dot product, table lookup and the fp16 conversions."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ringlet.backends.cpu.core.isa import ISA, LANES, Isa

SDOT = "llvm.aarch64.neon.sdot.v4i32.v16i8"
PMADDUBSW = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}  # by lanes
PMADDWD = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()

Codes = Callable[[int], Any]  # emits a quad's vector of unsigned codes
Tokens = Callable[[int], Sequence[Any]]  # emits each token's vector of signed activations for a quad


def vector(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [x.type for x in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def shuffle(b: Any, first: Any, second: Any, picks: Sequence[int]) -> Any:
    return b.shuffle_vector(first, second, vector(I32, len(picks))(list(picks)))


def _as(b: Any, x: Any, element: Any) -> Any:
    return b.bitcast(x, vector(element, x.type.count * x.type.element.width // element.width))


def _join(b: Any, registers: Sequence[Any]) -> Any:
    while len(registers) > 1:
        halves = zip(registers[::2], registers[1::2], strict=True)
        registers = [shuffle(b, x, y, range(2 * x.type.count)) for x, y in halves]
    return registers[0]


def _in_order(b: Any, x: Any) -> Any:
    """Pass `x` through empty assembly. LLVM would otherwise reorder a sum's terms until registers spill."""
    same = b.asm(ir.FunctionType(x.type, [x.type]), "", "=v,0", [x], side_effect=True)
    same.attributes.add("readnone")  # Loads on its two sides may still be merged.
    return same


def _vnni(b: Any, total: Any, codes: Any, x: Any) -> Any:
    return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * total.type.count}", total.type, total, codes, x)


def _pmadd(b: Any, total: Any, codes: Any, x: Any) -> Any:
    """Add to the 16-bit halves of `total`, which `_add_halves` then widens."""
    shorts = _as(b, total, I16)
    products = call(b, PMADDUBSW[total.type.count], shorts.type, _as(b, codes, I8), _as(b, x, I8))
    return _as(b, _in_order(b, b.add(shorts, products)), I32)


def _add_halves(b: Any, total: Any) -> Any:
    shorts = _as(b, total, I16)
    return call(b, PMADDWD[total.type.count], total.type, shorts, shorts.type(1))


def _arm(b: Any, total: Any, codes: Any, x: Any) -> Any:
    return call(b, SDOT, total.type, total, _as(b, codes, I8), _as(b, x, I8))


def _portable(b: Any, total: Any, codes: Any, x: Any) -> Any:
    """Multiply even and odd bytes separately, in the 16-bit lanes that every vector unit has."""
    codes, x = _as(b, codes, I16), _as(b, x, I16)
    eight, sixteen = codes.type(8), total.type(16)
    even = b.mul(b.and_(codes, codes.type(255)), b.ashr(b.shl(x, eight), eight))
    sums = _as(b, b.add(even, b.mul(b.lshr(codes, eight), b.ashr(x, eight))), I32)
    return b.add(total, b.add(b.ashr(sums, sixteen), b.ashr(b.shl(sums, sixteen), sixteen)))


MULTIPLY = {"vnni": _vnni, "pmadd": _pmadd, "arm": _arm, "portable": _portable}


class Instructions(Isa):
    def _registers(self, b: Any, x: Any) -> list[Any]:
        return [shuffle(b, x, x, range(first, first + self.lanes)) for first in range(0, LANES, self.lanes)]

    def dot(self, b: Any, quads: range, codes: Codes, tokens: Tokens, bits: int) -> list[Any]:
        """Emit for each token each lane's dot product, summed over its four bytes and over the quads.

        A quad meets all tokens before the next is decoded, so that few registers are live.
        """
        words, in_shorts = vector(I32), self.multiply == "pmadd"
        if bits > self.max_bits:
            nibbles = words(0x0F0F0F0F)
            low = self.dot(b, quads, lambda quad: b.and_(codes(quad), nibbles), tokens, 4)
            high = self.dot(b, quads, lambda quad: b.and_(b.lshr(codes(quad), words(4)), nibbles), tokens, 4)
            return [b.add(x, b.shl(y, words(4))) for x, y in zip(low, high, strict=True)]
        if in_shorts and len(quads) > (safe := 32767 // (2 * 127 * (2**bits - 1))):
            parts = (self.dot(b, some, codes, tokens, bits) for some in (quads[:safe], quads[safe:]))
            return list(map(b.add, *parts))
        multiply, zeros = MULTIPLY[self.multiply], [vector(I32, self.lanes)(0)] * (LANES // self.lanes)
        totals = defaultdict[int, list[Any]](lambda: zeros)
        for quad in quads:
            weights = self._registers(b, codes(quad))
            for token, x in enumerate(tokens(quad)):
                operands = zip(totals[token], weights, self._registers(b, x), strict=True)
                totals[token] = [multiply(b, *each) for each in operands]
        return [_join(b, [_add_halves(b, x) if in_shorts else x for x in each]) for each in totals.values()]

    def dot_in_pairs(self, b: Any, quads: range, codes: Codes, tokens: Tokens, bits: int) -> Any:
        """Emit `dot` for one token and codes of one or two bits, which in odd quads lie `bits` higher."""
        multiply, zeros = MULTIPLY[self.multiply], [vector(I32, self.lanes)(0)] * (LANES // self.lanes)
        in_shorts, totals = self.multiply == "pmadd", [zeros, zeros]
        for quad in quads:
            weights, x = self._registers(b, codes(quad)), self._registers(b, tokens(quad)[0])
            totals[quad % 2] = [multiply(b, *each) for each in zip(totals[quad % 2], weights, x, strict=True)]
        even, odd = ([_as(b, x, I16 if in_shorts else I32) for x in each] for each in totals)
        sums = [_as(b, b.add(x, b.ashr(y, y.type(bits))), I32) for x, y in zip(even, odd, strict=True)]
        return _join(b, [_add_halves(b, x) if in_shorts else x for x in sums])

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
        found = (call(b, name, entries.type, entries, _as(b, x, I8)) for x in self._registers(b, words))
        return _join(b, [_as(b, x, I32) for x in found])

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
