"""Reads weights as `matmul/layout.py` has them: `weight = code * scale + bias`, with one row in each lane.

These functions run while a kernel compiles, and emit the few instructions that its type needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from numba import types

from ringlet.backends.common.grid_words import count_words
from ringlet.backends.cpu.compiler.instructions import F32, I16, I32, I64, INSTRUCTIONS, vector
from ringlet.backends.cpu.compiler.primitives import FLOATS, emits, fetch_ahead, primitive, spread_rows
from ringlet.backends.cpu.compiler.values import Pointer, Tile
from ringlet.backends.cpu.compiler.words import Words
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.matmul.orders import AHEAD, ORDERS
from ringlet.quant import TYPES_BY_ID, Coding, ScaleFormat, WeightType
from ringlet.quant.bits import field_widths

BYTES = 0x01010101


def _lines(b: Any, plane: Any, count: Any) -> Any:
    """Advance the pointer `plane` by `count` vectors."""
    return b.gep(plane, [b.mul(count if hasattr(count, "type") else I64(count), I64(LANES))])


@dataclass(frozen=True)
class Group:
    b: Any
    kind: WeightType
    period: Any  # a pointer to the first word of the group's period
    index: Any  # the group's index in the period
    grid: Any

    def word(self, first: int, each: int = 0) -> Words:
        """Load word `first + each * index` of the period."""
        return Words.load(self.b, _lines(self.b, self.period, self.b.add(self.times(each), I64(first))))

    def times(self, factor: int) -> Any:
        return self.b.mul(self.index, I64(factor))

    def levels_of(self, codes: Words) -> Words:
        table = [x + self.kind.offset for x in self.kind.levels]
        return Words(self.b, INSTRUCTIONS.look_up(self.b, table, codes.value))


def _linear_quad(group: Group, quad: int) -> Words:
    fields, below = list[Words](), 0
    for width in field_widths(group.kind.bits):
        word, shift = divmod(quad * width, 8)
        fields.append((group.word(below + word) >> shift & (2**width - 1) * BYTES) << below)
        below += width
    return reduce(or_, fields)


def _levels_quad(group: Group, quad: int) -> Words:
    return group.levels_of(_linear_quad(group, quad))


def _trits_quad(group: Group, quad: int) -> Words:
    if quad >= 5:
        later: Words = group.word(quad - 1) >> group.times(2)
        return later & 3 * BYTES
    word = group.word(0, each=1)

    def spelled(digits: int) -> Words:
        """Return the number that each byte's first base-3 digits spell, which is at most 242."""
        even, odd = ((each & 0x00FF00FF).times_shorts(3**digits) for each in (word, word >> 8))
        return even >> 8 & 0x00FF00FF | odd & 0xFF00FF00

    return spelled(quad + 1) - spelled(quad).times_shorts(3) if quad else spelled(1)


def _grid_quad(group: Group, quad: int) -> Words:
    b, kind = group.b, group.kind
    assert kind.grid
    (indices, signs, higher_bits), (octet, half) = count_words(kind), divmod(quad, 2)
    entry, shift = (octet, 4 * half) if kind.grid.span == 8 else (quad, 0)
    index = group.word(entry // 4, indices + signs) >> entry % 4 * 8 & 0xFF
    if higher_bits:
        bit = group.times(higher_bits)
        line = b.add(b.udiv(bit, I64(32)), I64(8 * (indices + signs)))
        higher = Words.load(b, _lines(b, group.period, line)) >> b.urem(bit, I64(32))
        index |= (higher >> entry * (kind.bits - 8) & 2 ** (kind.bits - 8) - 1) << 8
    codes = index.gather(group.grid) >> shift & 15 * BYTES
    if signs:
        negative = group.word(indices, indices + signs) >> 4 * half + octet & BYTES
        codes |= negative << len(kind.levels).bit_length() - 2
    return group.levels_of(codes)


DECODERS: dict[Coding, Callable[[Group, int], Words]] = {
    Coding.LINEAR: _linear_quad,
    Coding.LEVELS: _levels_quad,
    Coding.TRITS: _trits_quad,
    Coding.GRID: _grid_quad,
}


def _constant(w: Any, name: str) -> int:
    return w.types[w.fields.index(name)].literal_value


def _kind_of(w: Any) -> WeightType:
    return TYPES_BY_ID[_constant(w, "TYPE")]


def _member(b: Any, w: Any, weights: Any, name: str) -> Any:
    return b.extract_value(weights, w.fields.index(name))


def _group_at(b: Any, w: Any, weights: Any, group: Any, *, prefetches: bool) -> Group:
    """Find a group, which is `tile * width / 32 + i`."""
    kind, codes = _kind_of(w), _member(b, w, weights, "codes")
    groups, words = ORDERS[kind.coding].period(kind)
    about = _lines(b, codes, b.udiv(b.mul(group, I64(words)), I64(groups)))
    for line in range(-(-words // groups) if prefetches else 0):
        fetch_ahead(b, b.gep(about, [I64(line * LANES + AHEAD // 4)]))
    period = _lines(b, codes, b.mul(b.udiv(group, I64(groups)), I64(words)))
    return Group(b, kind, period, b.urem(group, I64(groups)), _member(b, w, weights, "grid"))


@primitive
def quads_of(_: Any, w: Any, group: Any) -> Any:
    """Decode a group as eight *quads*: words whose unsigned bytes are four consecutive codes."""

    def emit(b: Any, weights: Any, group: Any) -> Sequence[Any]:
        ours = _group_at(b, w, weights, group, prefetches=False)
        return [DECODERS[ours.kind.coding](ours, quad).value for quad in range(8)]

    return emits(Tile(types.int32, 8), (w, types.int64), emit)


@primitive
def dot_quads(_: Any, w: Any, group: Any, FIRST: Any, COUNT: Any, x: Pointer, stride: Any, DEPTH: Any) -> Any:
    """Dot `COUNT` of a group's quads with `DEPTH` int8 tokens `stride` words apart. Quad `i` meets `x[i]`."""
    kind, quads = _kind_of(w), range(FIRST.literal_value, FIRST.literal_value + COUNT.literal_value)
    bits, depth = _constant(w, "BITS"), DEPTH.literal_value

    def emit(b: Any, weights: Any, group: Any, _: Any, __: Any, x: Any, stride: Any, ___: Any) -> Any:
        ours = _group_at(b, w, weights, group, prefetches=quads.start == 0)

        def tokens(quad: int) -> list[Any]:
            return spread_rows(b, b.gep(x, [I32(quad)]), stride, depth)

        if depth > 1 or kind.coding != Coding.LINEAR or bits > 2:
            return INSTRUCTIONS.dot(b, quads, lambda q: DECODERS[kind.coding](ours, q).value, tokens, bits)
        # Decoding such narrow codes costs one token more than multiplying them. So an odd quad shares the
        # shift of the one before it, and the sum of the odd ones is shifted instead.
        words = {quad // 2: ours.word(quad * bits // 8) >> quad * bits % 8 for quad in quads[::2]}

        def codes(quad: int) -> Any:
            return (words[quad // 2] & (2**bits - 1 << quad % 2 * bits) * BYTES).value

        return [INSTRUCTIONS.dot_in_pairs(b, quads, codes, tokens, bits)]

    return emits(Tile(types.int32, depth), (w, types.int64, FIRST, COUNT, x, types.int64, DEPTH), emit)


def _load(b: Any, plane: Any, line: Any, dtype: str) -> Any:
    p = Pointer(dtype)
    return p.widen(b, b.load(b.bitcast(_lines(b, plane, line), vector(p.stored).as_pointer()), align=1))


def _block_scale(b: Any, kind: WeightType, blocks: Any, line: Any) -> Any:
    if kind.scale_format == ScaleFormat.FP16:
        return _load(b, blocks, line, "float16")
    floats, byte = vector(F32), Words(b, _load(b, blocks, line, "uint8"))
    if kind.scale_format == ScaleFormat.E8M0:
        return b.fmul(b.bitcast((byte << 23).value, floats), floats(0.5))
    size = INSTRUCTIONS.widen_halves(b, b.trunc(((byte & 0x7F) << 7).value, vector(I16)))
    is_nan = b.icmp_signed("==", byte.value, vector(I32)(0x7F))
    return b.select(is_nan, floats(0.0), b.fmul(size, floats(128.0)))


def _group_scale(b: Any, kind: WeightType, groups: Any, index: Any) -> Any:
    floats = vector(F32)
    if kind.group_bits == 8:
        return b.sitofp(_load(b, groups, index, "int8"), floats)
    pair = Words(b, _load(b, groups, b.udiv(index, I64(2)), "uint8"))
    scale = pair >> b.mul(b.urem(index, I64(2)), I64(4)) & 15
    if kind.grid:
        return b.fmul(b.sitofp((scale << 1 | 1).value, floats), floats(kind.grid_factor))
    return b.sitofp(scale.value, floats)


def _side(w: Any, weight: Any, of_min: bool) -> Any:
    kind = _kind_of(w)

    def emit(b: Any, weights: Any, weight: Any) -> Sequence[Any]:
        def index(span: int) -> Any:
            return b.add(b.mul(b.udiv(weight, I64(span)), I64(1 + kind.has_min)), I64(int(of_min)))

        side = _block_scale(b, kind, _member(b, w, weights, "blocks"), index(kind.scale_span))
        if kind.group_bits:
            side = b.fmul(side, _group_scale(b, kind, _member(b, w, weights, "groups"), index(kind.group)))
        return [side]

    return emits(FLOATS, (w, types.int64), emit)


@primitive
def scale_at(_: Any, w: Any, weight: Any) -> Any:
    """Return the block scale times the group scale at `weight`, which is `tile * width + column`."""
    return _side(w, weight, False)


@primitive
def min_at(_: Any, w: Any, weight: Any) -> Any:
    return _side(w, weight, True)
