"""The vector primitives in which every CPU kernel is written. Arguments in capitals must be constants."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ringlet.backends.cpu.compiler.instructions import F32, I8, I32, I64, call, shuffle, vector
from ringlet.backends.cpu.compiler.values import Pointer, Tile, broadcast, splat
from ringlet.backends.cpu.core.isa import LANES

PRIMITIVES: dict[str, Any] = {}  # by the name under which `core/vector.py` offers each
FLOATS, WORDS = Tile(types.float32), Tile(types.int32)


def primitive(define: Callable[..., Any]) -> Any:
    return PRIMITIVES.setdefault(define.__name__, intrinsic(prefer_literal=True)(define))


def emits(result: Any, kinds: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """Define an intrinsic by `emit(builder, *arguments)`, which takes and returns tiles as lists of rows."""

    def lower(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(kinds, arguments, strict=True)
        out = emit(b, *(kind.rows(context, b, kind, x) if isinstance(kind, Tile) else x for kind, x in pairs))
        if isinstance(result, Tile):
            return result.of(b, out)
        return context.get_dummy_value() if out is None else out

    return result(*kinds), lower


def _row(b: Any, p: Any, stride: Any = None, index: int = 0) -> Any:
    start = b.gep(p, [b.mul(stride, stride.type(index))]) if index else p
    return b.bitcast(start, vector(p.type.pointee).as_pointer())


def _first_lanes(b: Any, count: Any) -> Any:
    return b.icmp_signed("<", vector(I32)(list(range(LANES))), splat(b, b.trunc(count, I32)))


def _masked(action: str, p: Pointer) -> str:
    return f"llvm.masked.{action}.v{LANES}{p.stored.intrinsic_name}.p0"


@primitive
def view(_: Any, p: Pointer, DTYPE: Any) -> Any:
    other = Pointer(DTYPE.literal_value)
    return emits(other, (p, DTYPE), lambda b, at, _: b.bitcast(at, other.stored.as_pointer()))


def fetch_ahead(b: Any, at: Any, level: int = 1) -> None:
    locality = I32(4 - level)
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(at, I8.as_pointer()), I32(0), locality, I32(1))


@primitive
def prefetch(_: Any, p: Pointer) -> Any:
    return emits(types.none, (p,), fetch_ahead)


@primitive
def load(_: Any, p: Pointer) -> Any:
    return emits(Tile(p.element), (p,), lambda b, at: [p.widen(b, b.load(_row(b, at), align=1))])


@primitive
def load_some(_: Any, p: Pointer, count: Any) -> Any:
    """Load the first `count` lanes. The others are zero, and touch no memory."""

    def emit(b: Any, at: Any, count: Any) -> Any:
        stored = vector(p.stored)
        with b.if_else(b.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
            with whole:
                full, full_block = b.load(_row(b, at), align=1), b.block
            with part:
                mask, some_block = _first_lanes(b, count), b.block
                some = call(b, _masked("load", p), stored, _row(b, at), I32(1), mask, stored(None))
        either = b.phi(stored)
        either.add_incoming(full, full_block)
        either.add_incoming(some, some_block)
        return [p.widen(b, either)]

    return emits(Tile(p.element), (p, types.int64), emit)


@primitive
def load_rows(_: Any, p: Pointer, stride: Any, DEPTH: Any) -> Any:
    def emit(b: Any, at: Any, stride: Any, _: Any) -> Any:
        return [p.widen(b, b.load(_row(b, at, stride, i), align=1)) for i in range(DEPTH.literal_value)]

    return emits(Tile(p.element, DEPTH.literal_value), (p, types.int64, DEPTH), emit)


@primitive
def load_words(_: Any, p: Pointer, stride: Any) -> Any:
    """Load `LANES` rows of words that begin `stride` bytes apart, from a pointer to bytes."""

    def emit(b: Any, at: Any, stride: Any) -> Any:
        rows = (b.gep(at, [b.mul(stride, I64(i))]) for i in range(LANES))
        return [b.load(b.bitcast(row, vector(I32).as_pointer()), align=1) for row in rows]

    return emits(Tile(types.int32, LANES), (p, types.int64), emit)


def spread_rows(b: Any, at: Any, stride: Any, depth: int) -> list[Any]:
    return [splat(b, b.load(b.gep(at, [b.mul(stride, stride.type(i))]))) for i in range(depth)]


@primitive
def spread(_: Any, p: Pointer, stride: Any, DEPTH: Any) -> Any:
    """Return a tile whose row `i` holds `p[i * stride]` in every lane."""

    def emit(b: Any, at: Any, stride: Any, _: Any) -> Any:
        return [p.widen(b, row) for row in spread_rows(b, at, stride, DEPTH.literal_value)]

    return emits(Tile(p.element, DEPTH.literal_value), (p, types.int64, DEPTH), emit)


@primitive
def store(_: Any, p: Pointer, x: Tile) -> Any:
    """Store the rows of `x` end to end at `p`."""

    def emit(b: Any, at: Any, rows: Any) -> None:
        for i, row in enumerate(rows):
            b.store(p.narrow(b, row), _row(b, at, I32(LANES), i), align=1)

    return emits(types.none, (p, x), emit)


@primitive
def store_some(_: Any, p: Pointer, x: Tile, count: Any) -> Any:
    def emit(b: Any, at: Any, rows: Any, count: Any) -> None:
        stored = p.narrow(b, rows[0])
        with b.if_else(b.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
            with whole:
                b.store(stored, _row(b, at), align=1)
            with part:
                mask = _first_lanes(b, count)
                call(b, _masked("store", p), ir.VoidType(), stored, _row(b, at), I32(1), mask)

    return emits(types.none, (p, x, types.int64), emit)


@primitive
def zeros(_: Any, DEPTH: Any) -> Any:
    depth = DEPTH.literal_value
    return emits(Tile(types.float32, depth), (DEPTH,), lambda b, _: [vector(F32)(0.0)] * depth)


@primitive
def lanes(_: Any) -> Any:
    """Return a vector that holds each lane's index."""
    return emits(WORDS, (), lambda b: [vector(I32)(list(range(LANES)))])


@primitive
def reinterpret(_: Any, x: Tile) -> Any:
    """Bitcast a tile of floats to words, or of words to floats."""
    other = Tile(types.int32 if x.element == types.float32 else types.float32, x.depth)
    return emits(other, (x,), lambda b, rows: [b.bitcast(row, other.llvm.element) for row in rows])


@primitive
def where(_: Any, condition: Tile, x: Any, y: Any) -> Any:
    result = broadcast(condition, x, y)

    def lower(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        wanted = Tile(types.boolean, result.depth), result, result
        rows = (
            tile.rows(context, b, *pair)
            for tile, *pair in zip(wanted, signature.args, arguments, strict=True)
        )
        return result.of(b, [b.select(*three) for three in zip(*rows, strict=True)])

    return result(condition, x, y), lower


def _swap(b: Any, row: Any, distance: int) -> Any:
    return shuffle(b, row, row, [lane ^ distance for lane in range(LANES)])


@primitive
def swap(_: Any, x: Tile, DISTANCE: Any) -> Any:
    """Exchange lanes, so that lane `i` gets lane `i ^ DISTANCE`."""
    return emits(x, (x, DISTANCE), lambda b, rows, _: [_swap(b, row, DISTANCE.literal_value) for row in rows])


def _across_lanes(x: Tile, join: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(b: Any, rows: Any) -> Any:
        row = reduce(lambda row, distance: join(b, row, _swap(b, row, distance)), (8, 4, 2, 1), rows[0])
        return b.extract_element(row, I32(0))

    return emits(types.float32, (x,), emit)


@primitive
def total(_: Any, x: Tile) -> Any:
    return _across_lanes(x, lambda b, one, other: b.fadd(one, other))


@primitive
def largest(_: Any, x: Tile) -> Any:
    return _across_lanes(x, lambda b, one, other: b.select(b.fcmp_ordered(">", one, other), one, other))


@primitive
def add_rows(_: Any, x: Tile) -> Any:
    def emit(b: Any, rows: Any) -> Any:
        while len(rows) > 1:
            rows = [b.fadd(*pair, flags=["contract"]) for pair in zip(rows[::2], rows[1::2], strict=True)]
        return rows

    return emits(FLOATS, (x,), emit)


@primitive
def totals(_: Any, x: Tile) -> Any:
    """Sum each of a tile's `LANES` rows, and return the sum of row `i` in lane `i`."""

    def emit(b: Any, rows: Any) -> Any:
        while len(rows) > 1:
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [b.fadd(*(shuffle(b, *pair, range(i, 2 * LANES, 2)) for i in (0, 1))) for pair in pairs]
        return rows

    return emits(FLOATS, (x,), emit)


@primitive
def transposed(_: Any, x: Tile) -> Any:
    """Transpose a tile of `LANES` rows, by swapping blocks across the diagonal, the largest first."""

    def emit(b: Any, rows: Any) -> Any:
        for size in 8, 4, 2, 1:
            low = [LANES + lane - size if lane & size else lane for lane in range(LANES)]
            high = [LANES + lane if lane & size else lane + size for lane in range(LANES)]
            pairs = [(rows[i & ~size], rows[i | size]) for i in range(LANES)]
            rows = [shuffle(b, *pair, high if i & size else low) for i, pair in enumerate(pairs)]
        return rows

    return emits(x, (x,), emit)


def _word(b: Any, address: Any) -> Any:
    return b.inttoptr(address, I64.as_pointer())


@primitive
def prefetch_far(_: Any, address: Any) -> Any:
    """Fetch a line into the L2 cache."""
    return emits(types.none, (types.int64,), lambda b, at: fetch_ahead(b, _word(b, at), level=2))


def _atomic(operation: str) -> Any:
    """Update the int64 at an address, and return what it held before."""
    return emits(
        types.int64, (types.int64,) * 2, lambda b, at, x: b.atomic_rmw(operation, _word(b, at), x, "seq_cst")
    )


@primitive
def atomic_add(_: Any, address: Any, amount: Any) -> Any:
    return _atomic("add")


@primitive
def atomic_max(_: Any, address: Any, least: Any) -> Any:
    return _atomic("max")


@primitive
def atomic_store(_: Any, address: Any, value: Any) -> Any:
    return _atomic("xchg")


@primitive
def atomic_load(_: Any, address: Any) -> Any:
    return emits(types.int64, (types.int64,), lambda b, at: b.load_atomic(_word(b, at), "acquire", 8))


@primitive
def call_entry(_: Any, address: Any, task: Any, scratch: Any, packed: Any) -> Any:
    """Call a kernel's entry point, or a C function that takes up to three words."""

    def emit(b: Any, address: Any, *arguments: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [x.type for x in arguments])
        b.call(b.inttoptr(address, function.as_pointer()), arguments)

    return emits(types.none, (types.int64, types.int64, scratch, types.int64), emit)
