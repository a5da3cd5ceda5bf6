"""Which method multiplies so many tokens by a matrix: a pure function of device, type and shape."""

from enum import Enum
from typing import NamedTuple

from ringlet.device import Device
from ringlet.ops.packed_matmul.orders import UNIT
from ringlet.quant import Coding, WeightType

ROW_MULTIPLE = 128  # of a slice, where that many fit: whole tiles for cuBLAS
THIN_TOKENS = range(5, 9)  # fewer would leave no room for a woven operand
THIN_SLICE = 4 * UNIT


class Method(Enum):
    GEMV = "one token"
    DP4A = "dp4a tiles"
    THIN = "thin tiles"
    GEMM = "packed tiles"
    BLAS = "unpack + BLAS"


class Choice(NamedTuple):
    method: Method
    tokens: int  # in one call; only BLAS cuts a product into several
    rows: int


def choose(device: Device, kind: WeightType, tokens: int, rows: int, width: int) -> Choice:
    if tokens == 1:
        return Choice(Method.GEMV, tokens, rows)
    if _takes_blas(device, tokens, width, kind):
        return Choice(Method.BLAS, *_largest_call(device, tokens, rows, width))
    if kind.dtype and tokens <= 8 and tokens * rows <= 8 * device.processors:  # bound by latency alone
        return Choice(Method.GEMV, tokens, rows)
    if kind.has_two_bit_units and takes_woven(device, tokens, width):
        return Choice(Method.THIN, tokens, rows)
    in_int8 = kind.dtype is None and takes_int8(device, tokens, width)
    return Choice(Method.DP4A if in_int8 else Method.GEMM, tokens, rows)


def takes_int8(device: Device, tokens: int, width: int) -> bool:
    """Whether packed weights meet int8 activations. Matrices of any type and height may share those."""
    suits = tokens <= device.target.dp4a_max_batch or not device.target.matrix_instruction
    return tokens == 1 or (suits and not _takes_blas(device, tokens, width))


def takes_woven(device: Device, tokens: int, width: int) -> bool:
    """Whether 2-bit weights meet fp16 activations in the order of `sink.gpu.woven`."""
    suits = device.target.thin_gemm and tokens in THIN_TOKENS and width % THIN_SLICE == 0
    return suits and not _takes_blas(device, tokens, width)


def call_bytes(tokens: int, rows: int, width: int) -> int:
    """What counts against the scratch bound: a call's fp16 weights and input, and its fp32 output."""
    return 2 * rows * width + 2 * tokens * width + 4 * tokens * rows


def scratch_bytes(device: Device, kind: WeightType, most_tokens: int, rows: int, width: int) -> int:
    """Enough for the unpacked weights of any call with up to `most_tokens`."""
    if kind.name == "F16" or choose(device, kind, most_tokens, rows, width).method != Method.BLAS:
        return 0
    return min(2 * rows * width, _bound(device))


def _bound(device: Device) -> int:
    return device.settings.blas_scratch_mib << 20


def _takes_blas(device: Device, tokens: int, width: int, kind: WeightType | None = None) -> bool:
    settings, own = device.settings, device.target.blas_min_batch
    if own and device.target.matrix_instruction and kind and (kind.coding, kind.bits) == (Coding.LINEAR, 2):
        own *= 2  # these unpack cheaply, and keep the packed tiles ahead for longer
    if settings.matmul == "packed" or call_bytes(1, 1, width) > _bound(device):
        return False
    least = 2 if settings.matmul == "blas" else settings.blas_min_batch or own
    return least is not None and tokens >= least


def _largest_call(device: Device, tokens: int, rows: int, width: int) -> tuple[int, int]:
    """The input may fill half of the bound, and as many rows of weights as then fit take the rest."""
    bound = _bound(device)
    if call_bytes(tokens, rows, width) <= bound:
        return tokens, rows
    tokens = min(tokens, max(bound // 2 // (2 * width + 4), 1))
    fitting = (bound - 2 * tokens * width) // (2 * width + 4 * tokens)
    return tokens, min(rows, fitting // ROW_MULTIPLE * ROW_MULTIPLE or fitting)
