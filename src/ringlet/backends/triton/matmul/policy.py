"""Chooses the matmul method, as a pure function of the device, the weight type and the shape."""

from enum import Enum
from typing import NamedTuple

from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.operands import call_bytes, takes_blas, takes_int8, takes_swizzled
from ringlet.quant import WeightType

ROW_MULTIPLE = 128  # A slice's rows are a multiple of this where they fit, to give cuBLAS whole tiles.


class Method(Enum):
    GEMV = "one token"
    DP4A = "dp4a tiles"
    THIN = "thin tiles"
    GEMM = "packed tiles"
    BLAS = "unpack + BLAS"


class Choice(NamedTuple):
    method: Method
    tokens: int  # tokens in one call; only BLAS cuts a product into several
    rows: int


def choose(device: Device, kind: WeightType, tokens: int, rows: int, width: int) -> Choice:
    if tokens == 1:
        return Choice(Method.GEMV, tokens, rows)
    if takes_blas(device, tokens, width, kind):
        return Choice(Method.BLAS, *_largest_call(device, tokens, rows, width))
    if kind.dtype and tokens <= 8 and tokens * rows <= 8 * device.processors:  # This is latency-bound.
        return Choice(Method.GEMV, tokens, rows)
    if kind.has_two_bit_units and takes_swizzled(device, tokens, width):
        return Choice(Method.THIN, tokens, rows)
    in_int8 = kind.dtype is None and takes_int8(device, tokens, width)
    return Choice(Method.DP4A if in_int8 else Method.GEMM, tokens, rows)


def scratch_bytes(device: Device, kind: WeightType, max_tokens: int, rows: int, width: int) -> int:
    """Return the bytes that hold the unpacked weights of any call with up to `max_tokens`."""
    if kind.name == "F16" or choose(device, kind, max_tokens, rows, width).method != Method.BLAS:
        return 0
    return min(2 * rows * width, _bound(device))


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
