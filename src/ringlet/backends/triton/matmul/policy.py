"""Chooses the matmul method, as a pure function of the device, the weight type and the shape."""

from enum import Enum
from typing import NamedTuple

from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.operands import (
    MAX_SWIZZLED_TOKENS,
    call_bytes,
    may_take_int8_cores,
    takes_blas,
    takes_int8,
    takes_swizzled,
)
from ringlet.graph.ops.base import ROTATED_BLOCK
from ringlet.quant import WeightType

ROW_MULTIPLE = 128  # A slice's rows are a multiple of this where they fit, to give cuBLAS whole tiles.
UNPACKED_INT8_TOKENS = 1024  # From so many on, rotating and rounding the weights in each step pays.
UNPACKED_INT8_ROWS = 2048  # With fewer rows, rounding the activations costs more than int8 saves.
UNPACKED_INT8_BITS = 4.5  # Finer weights would lose too much beside what their own quantization costs.


class Method(Enum):
    GEMV = "one token"
    DP4A = "dp4a tiles"
    INT8 = "int8 tiles"
    GEMM = "packed tiles"
    BLAS = "unpack + BLAS"
    UNPACKED_INT8 = "unpack + int8 tiles"


class Choice(NamedTuple):
    method: Method
    tokens: int  # tokens in one call; only BLAS cuts a product into several
    rows: int


def choose(device: Device, kind: WeightType, tokens: int, rows: int, width: int, block: int = 1) -> Choice:
    """`block` is that of the file's rotation."""
    if tokens == 1:
        return Choice(Method.GEMV, tokens, rows)
    if method := _int8_method(device, kind, tokens, rows, width, block):
        return Choice(method, tokens, rows)
    if takes_blas(device, tokens, width, kind):
        return Choice(Method.BLAS, *_largest_call(device, tokens, rows, width))
    if kind.dtype and tokens <= 16 and tokens * rows <= 12 * device.processors:  # This is latency-bound.
        return Choice(Method.GEMV, tokens, rows)
    in_int8 = kind.dtype is None and takes_int8(device, tokens, width)
    return Choice(Method.DP4A if in_int8 else Method.GEMM, tokens, rows)


def scratch_bytes(
    device: Device, kind: WeightType, max_tokens: int, rows: int, width: int, block: int = 1
) -> int:
    """Return the scratch for unpacked weights and rounded tokens, in any call with up to `max_tokens`."""

    def bytes_for(tokens: int) -> int:
        match choose(device, kind, tokens, rows, width, block).method:
            case Method.INT8 if tokens > MAX_SWIZZLED_TOKENS:
                return _int8_bytes(tokens, 0, width)
            case Method.UNPACKED_INT8:
                return _int8_bytes(tokens, rows, width)
            case Method.BLAS if kind.name != "F16":
                return min(2 * rows * width, _bound(device))
        return 0

    # Fewer tokens may take another method, so try the most that each one takes.
    fitting = (_bound(device) - _int8_bytes(0, rows, width)) // (pad_to_blocks(width) + 4)
    limits = max_tokens, MAX_SWIZZLED_TOKENS, UNPACKED_INT8_TOKENS - 1, max(fitting, 1)
    return max(bytes_for(min(tokens, max_tokens)) for tokens in limits)


def pad_to_blocks(width: int) -> int:
    return -(-width // ROTATED_BLOCK) * ROTATED_BLOCK


def _int8_method(
    device: Device, kind: WeightType, tokens: int, rows: int, width: int, block: int
) -> Method | None:
    folds = kind.has_two_bit_units and block >= ROTATED_BLOCK
    if folds and takes_swizzled(device, tokens, width):
        return Method.INT8
    if tokens <= MAX_SWIZZLED_TOKENS or not may_take_int8_cores(device, tokens):
        return None
    if folds:
        return Method.INT8
    large = tokens >= UNPACKED_INT8_TOKENS and rows >= UNPACKED_INT8_ROWS
    pays = large and kind.bits_per_weight <= UNPACKED_INT8_BITS and pad_to_blocks(width) <= 1.25 * width
    wanted = pays or device.config.matmul == "all-int8"
    return Method.UNPACKED_INT8 if wanted and _int8_bytes(tokens, rows, width) <= _bound(device) else None


def _int8_bytes(tokens: int, rows: int, width: int) -> int:
    """Count int8 weights and tokens, and the tokens' scales with their alignment."""
    return (rows + tokens) * pad_to_blocks(width) + 4 * tokens + 256


def _bound(device: Device) -> int:
    return device.config.blas_scratch_mib << 20


def _largest_call(device: Device, tokens: int, rows: int, width: int) -> tuple[int, int]:
    """Size a BLAS call as (tokens, rows). The input may take half of the bound, and weights the rest."""
    bound = _bound(device)
    if call_bytes(tokens, rows, width) <= bound:
        return tokens, rows
    tokens = min(tokens, max(bound // 2 // (2 * width + 4), 1))
    fitting = (bound - 2 * tokens * width) // (2 * width + 4 * tokens)
    return tokens, min(rows, fitting // ROW_MULTIPLE * ROW_MULTIPLE or fitting)
