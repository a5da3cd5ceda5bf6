"""The formats of a matmul's operand. Each value gets one format, which its writer and readers share."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ringlet.backends.common.device import Device
from ringlet.graph.ops.base import Layout
from ringlet.quant import Coding, WeightType

UNIT = 64  # The layouts of weights and of int8 operands both repeat after this many columns.
SLICE = 4 * UNIT  # columns that the int8 matrix cores take together from 2-bit weights
MIN_SWIZZLED_TOKENS = 3
MAX_SWIZZLED_TOKENS = 64  # With more, a scale for each slice costs too many registers.
INT8_SETTINGS = "auto", "all-int8"  # These values of `matmul` allow the int8 matrix cores.


def count_units(width: int) -> int:
    return -(-width // UNIT)


class Operand(NamedTuple):
    """A typed view of a value's fp32 place.

    `data` is one of: fp32, with no scales; fp16, with a scale for each row; int8 `[rows, 4 runs, units, 16]`
    for `dp4a`, with a scale for every 32 columns; or swizzled int8, with scales `[slices, rows]`.
    """

    data: Tensor
    scales: Tensor | None
    shape: torch.Size
    swizzled: bool = False

    @classmethod
    def of(cls, place: Tensor, layout: Layout, device: Device) -> Self:
        rows, width = place.shape
        if layout == Layout.DENSE or (layout == Layout.FLOAT_OPERAND and rows == 1):
            return cls(place, None, place.shape)
        words = place.view(-1)
        if layout == Layout.TWO_BIT_OPERAND and takes_swizzled(device, rows, width):
            codes, scales = words.tensor_split([rows * width // 4])
            scales = scales[: width // SLICE * rows].view(-1, rows)
            return cls(codes.view(torch.int8).view(rows, width), scales, place.shape, swizzled=True)
        if layout.is_packed and takes_int8(device, rows, width):
            units = rows * count_units(width)
            codes, scales = words.tensor_split([units * UNIT // 4])
            return cls(codes.view(torch.int8), scales[: 2 * units], place.shape)
        halves = rows * width
        return cls(words.view(torch.float16)[:halves], words[-(-halves // 8) * 4 :][:rows], place.shape)

    @property
    def words(self) -> Tensor:
        """The data as the `dp4a` kernels load it: int8 comes in words of 32 bits."""
        return self.data.view(torch.int32) if self.data.dtype == torch.int8 else self.data


def takes_int8(device: Device, tokens: int, width: int) -> bool:
    """Tell whether packed weights take int8 activations. Matrices of any type and height get one answer."""
    suits = tokens <= device.target.dp4a_max_batch or not device.target.matrix_instruction
    return tokens == 1 or (suits and not takes_blas(device, tokens, width))


def takes_swizzled(device: Device, tokens: int, width: int) -> bool:
    """Tell whether 2-bit weights take int8 activations in the order of `epilogue.swizzled`."""
    suits = MIN_SWIZZLED_TOKENS <= tokens <= MAX_SWIZZLED_TOKENS and width % SLICE == 0
    return suits and may_take_int8_cores(device, tokens)


def may_take_int8_cores(device: Device, tokens: int) -> bool:
    """A user's threshold for BLAS beats the int8 matrix cores, and a target's own does not."""
    config = device.config
    asks_for_blas = config.blas_min_batch is not None and tokens >= config.blas_min_batch
    return device.target.int8_cores and config.matmul in INT8_SETTINGS and not asks_for_blas


def takes_blas(device: Device, tokens: int, width: int, kind: WeightType | None = None) -> bool:
    """Tell whether the weights are unpacked for the BLAS library, which takes plain fp16 activations."""
    config, own = device.config, device.target.blas_min_batch
    if own and device.target.matrix_instruction and kind and (kind.coding, kind.bits) == (Coding.LINEAR, 2):
        own *= 2  # 2-bit weights unpack cheaply, so the packed GEMM stays ahead for longer.
    if config.matmul == "packed" or call_bytes(1, 1, width) > config.blas_scratch_mib << 20:
        return False
    least = 2 if config.matmul == "blas" else config.blas_min_batch or own
    return least is not None and tokens >= least


def call_bytes(tokens: int, rows: int, width: int) -> int:
    """Count a BLAS call's bytes against `blas_scratch_mib`: fp16 weights and input, and fp32 output."""
    return 2 * rows * width + 2 * tokens * width + 4 * tokens * rows
