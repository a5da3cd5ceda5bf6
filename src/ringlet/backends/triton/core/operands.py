"""The formats of a matmul's operand. Each value gets one format, which its writer and readers share."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ringlet.backends.common.device import Device
from ringlet.graph.ops.base import Layout
from ringlet.quant import Coding, WeightType

UNIT = 64  # The layouts of weights and of int8 operands both repeat after this many columns.
SWIZZLED_ROWS = 8
THIN_TOKENS = range(5, SWIZZLED_ROWS + 1)  # Fewer rows would leave no room for a swizzled operand.
THIN_SLICE = 4 * UNIT


def count_units(width: int) -> int:
    return -(-width // UNIT)


class Operand(NamedTuple):
    """A typed view of a value's fp32 place.

    `data` is fp32 with no scales; or fp16 with a scale for each row, perhaps swizzled; or int8
    `[rows, 4 runs, units, 16]`, in the weights' order, with a scale for every 32 columns.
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
        if layout.is_packed and takes_int8(device, rows, width):
            units = rows * count_units(width)
            return cls(
                words[: units * UNIT // 4].view(torch.int8),
                words[units * UNIT // 4 :][: 2 * units],
                place.shape,
            )
        swizzled = layout == Layout.TWO_BIT_OPERAND and takes_swizzled(device, rows, width)
        halves = (SWIZZLED_ROWS if swizzled else rows) * width
        return cls(
            words.view(torch.float16)[:halves], words[-(-halves // 8) * 4 :][:rows], place.shape, swizzled
        )

    @property
    def words(self) -> Tensor:
        """The data as the kernels load it: int8 and swizzled fp16 come in words of 32 bits."""
        return self.data.view(torch.int32) if self.swizzled or self.data.dtype == torch.int8 else self.data


def takes_int8(device: Device, tokens: int, width: int) -> bool:
    """Tell whether packed weights take int8 activations. Matrices of any type and height get one answer."""
    suits = tokens <= device.target.dp4a_max_batch or not device.target.matrix_instruction
    return tokens == 1 or (suits and not takes_blas(device, tokens, width))


def takes_swizzled(device: Device, tokens: int, width: int) -> bool:
    """Tell whether 2-bit weights take fp16 activations in the order of `epilogue.swizzled`."""
    suits = device.target.thin_gemm and tokens in THIN_TOKENS and width % THIN_SLICE == 0
    return suits and not takes_blas(device, tokens, width)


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
