"""Teaches Numba the two types of `core/values.py`, with their operators."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.datamodel import models
from numba.extending import lower_builtin, register_model, type_callable

from ringlet.backends.cpu.compiler.instructions import (
    F32,
    I8,
    I16,
    I32,
    INSTRUCTIONS,
    drop_bits,
    shuffle,
    vector,
)
from ringlet.backends.cpu.core.isa import LANES

STORED = {"float32": F32, "float16": I16, "bfloat16": I16, "int32": I32, "int16": I16}
STORED |= {"int8": I8, "uint8": I8}
STORED["float8_e4m3fn"] = I8  # Kernels can read fp8, but not write it.
HELD = {types.float32: F32, types.int32: I32, types.boolean: ir.IntType(1)}


class Tile(types.Type):
    def __init__(self, element: Any, depth: int = 1) -> None:
        self.element, self.depth = element, depth
        self.llvm = ir.ArrayType(vector(HELD[element]), depth)
        super().__init__(f"Tile({element}, {depth})")

    def of(self, b: Any, rows: Sequence[Any]) -> Any:
        tile = self.llvm(ir.Undefined)
        for i, row in enumerate(rows):
            tile = b.insert_value(tile, row, i)
        return tile

    def rows(self, context: Any, b: Any, kind: Any, x: Any) -> list[Any]:
        """Broadcast `x`, a number or tile of the type `kind`, to this tile, and return the rows."""
        if not isinstance(kind, Tile):
            return [splat(b, context.cast(b, x, kind, self.element))] * self.depth
        rows = [b.extract_value(x, i % kind.depth) for i in range(self.depth)]
        return rows if kind.element == self.element else [b.sitofp(row, vector(F32)) for row in rows]


class Pointer(types.Type):
    def __init__(self, dtype: str) -> None:
        self.dtype, self.stored = dtype, STORED[dtype]
        self.element = types.float32 if "float" in dtype else types.int32
        super().__init__(f"Pointer({dtype})")

    def widen(self, b: Any, x: Any) -> Any:
        match self.dtype:
            case "float16":
                return INSTRUCTIONS.widen_halves(b, x)
            case "bfloat16":
                return b.bitcast(b.shl(b.zext(x, vector(I32)), vector(I32)(16)), vector(F32))
            case "float8_e4m3fn":  # Its bits, placed in an fp16 number, read 256 times too small.
                shorts = vector(I16)
                halves = b.and_(b.shl(b.sext(x, shorts), shorts(7)), shorts(0xBFFF))
                return b.fmul(INSTRUCTIONS.widen_halves(b, halves), vector(F32)(256.0))
            case "int16" | "int8" | "uint8":
                return (b.zext if self.dtype == "uint8" else b.sext)(x, vector(I32))
        return x

    def narrow(self, b: Any, x: Any) -> Any:
        match self.dtype:
            case "float16":
                return INSTRUCTIONS.narrow_halves(b, x)
            case "bfloat16":
                rounded = drop_bits(b, b.bitcast(x, vector(I32)), 16)
                is_number = b.fcmp_ordered("ord", x, x)
                return b.trunc(b.select(is_number, rounded, vector(I32)(0x7FC0)), vector(I16))
            case "int16" | "int8" | "uint8":
                return b.trunc(x, vector(self.stored))
        return x


@register_model(Tile)
def _tile_model(manager: Any, kind: Tile) -> Any:
    return models.PrimitiveModel(manager, kind, kind.llvm)


@register_model(Pointer)
def _pointer_model(manager: Any, kind: Pointer) -> Any:
    return models.PrimitiveModel(manager, kind, kind.stored.as_pointer())


def splat(b: Any, x: Any) -> Any:
    first = b.insert_element(vector(x.type)(None), x, I32(0))
    return shuffle(b, first, first, [0] * LANES)


def broadcast(*kinds: Any) -> Tile:
    """Return the tile type to which these tiles and numbers promote."""
    elements = [kind.element if isinstance(kind, Tile) else kind for kind in kinds]
    element = types.boolean if all(kind == types.boolean for kind in elements) else types.int32
    if any(isinstance(kind, types.Float) for kind in elements):
        element = types.float32
    return Tile(element, max(getattr(kind, "depth", 1) for kind in kinds))


def _define(functions: Sequence[Any], emit: Callable[[Any, bool, Any, Any], Any], compares: bool) -> None:
    def typer(x: Any, y: Any) -> Tile | None:
        if not (isinstance(x, Tile) or isinstance(y, Tile)):
            return None
        return Tile(types.boolean, broadcast(x, y).depth) if compares else broadcast(x, y)

    def lower(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        common = broadcast(*signature.args)
        xs, ys = (common.rows(context, b, *pair) for pair in zip(signature.args, arguments, strict=True))
        floats = common.element == types.float32
        return signature.return_type.of(b, [emit(b, floats, x, y) for x, y in zip(xs, ys, strict=True)])

    for function in functions:
        type_callable(function)(lambda context: typer)
        for kinds in (Tile, Tile), (Tile, types.Number), (types.Number, Tile):
            lower_builtin(function, *kinds)(lower)


def _arithmetic(name: str, instruction: str) -> None:
    def emit(b: Any, floats: bool, x: Any, y: Any) -> Any:
        if floats:
            return getattr(b, f"f{instruction}")(x, y, flags=["contract"])
        return getattr(b, instruction)(x, y)

    _define([getattr(operator, f"__{prefix}{name}__") for prefix in ("", "i")], emit, compares=False)


def _comparison(function: Any, sign: str) -> None:
    _define(
        [function], lambda b, floats, x, y: (b.fcmp_ordered if floats else b.icmp_signed)(sign, x, y), True
    )


for _name, _instruction in {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div",
    "and": "and_", "or": "or_", "xor": "xor", "lshift": "shl", "rshift": "lshr",
}.items():  # fmt: skip
    _arithmetic(_name, _instruction)
for _function, _sign in {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="}.items():
    _comparison(_function, _sign)


@type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    return lambda p, by: p if isinstance(p, Pointer) and isinstance(by, types.Integer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _offset(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
    return b.gep(arguments[0], [arguments[1]])


@type_callable(operator.getitem)
def _type_read(context: Any) -> Any:
    return lambda p, at: _scalar(p) if isinstance(p, Pointer) else None


def _scalar(p: Pointer) -> Any:
    return types.float32 if p.element == types.float32 else types.int64


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _read(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
    p, stored = signature.args[0], b.load(_offset(context, b, signature, arguments))
    return context.cast(b, b.extract_element(p.widen(b, splat(b, stored)), I32(0)), p.element, _scalar(p))


@type_callable(operator.setitem)
def _type_write(context: Any) -> Any:
    return lambda p, at, x: types.none if isinstance(p, Pointer) else None


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Number)
def _write(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
    p, _, kind = signature.args
    stored = p.narrow(b, splat(b, context.cast(b, arguments[2], kind, p.element)))
    b.store(b.extract_element(stored, I32(0)), _offset(context, b, signature, arguments))
    return context.get_dummy_value()
