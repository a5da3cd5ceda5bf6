"""The epilogue of the row-wise kernels: signs, a Hadamard transform, and rounding into a matmul's operand."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.common.context import Context
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.intrinsics import reciprocal, scatter, scatter_reduced
from ringlet.backends.triton.core.inverse import log2
from ringlet.backends.triton.core.operands import Operand
from ringlet.graph.ops.epilogue import Epilogue


class EpilogueArgs(NamedTuple):
    """An epilogue as a kernel's argument. With `scales` it writes a matmul operand, in the type of `data`."""

    data: Any
    stride: Any  # elements from one row to the next; if swizzled, scales from one slice to the next
    scales: Any
    signs: Any
    BLOCK: tl.constexpr  # the Hadamard transform's block size
    INVERSE: tl.constexpr
    SWIZZLED: tl.constexpr

    @classmethod
    def plain(cls, out: Tensor) -> Self:
        return cls(out, out.stride(0), None, None, *map(tl.constexpr, (1, False, False)))


@triton.jit
def swizzled(column: tl.tensor) -> tl.tensor:
    """Return a column's place among its 256, in the order in which `folding.expand` yields the weights."""
    unit, half, odd = column >> 6, column >> 5 & 1, column >> 4 & 1
    pair, word = column >> 3 & 1, column >> 1 & 3
    return word * 64 + pair * 32 + odd * 16 + unit * 4 + (column & 1) * 2 + half


def bind_epilogue(context: Context, epilogue: Epilogue, out: Tensor | Operand) -> EpilogueArgs:
    operand = out if isinstance(out, Operand) else Operand(out, None, out.shape)
    data, scales, (rows, width), is_swizzled = operand
    facts = map(tl.constexpr, (epilogue.block, epilogue.inverse, is_swizzled))
    stride = rows if is_swizzled else tl.constexpr(width if isinstance(out, Operand) else out.stride(0))
    return EpilogueArgs(data, stride, scales, context.store.signs(epilogue.rotation), *facts)


class RowTiling(NamedTuple):
    columns: int
    programs: int  # programs that share a row
    warps: int


def tile_rows(rows: int, width: int, blocks: Sequence[int], device: Device) -> RowTiling:
    """Tile the rows without cutting a block. Few rows are latency-bound, so each gets many programs."""
    columns = max(min(triton.next_power_of_2(width), 1024), 128, *blocks)
    tiles = triton.cdiv(width, columns)
    programs = tiles if rows <= 64 else min(tiles, 4) if rows <= device.processors else 1
    few_warps = programs == 1 and columns == max(blocks) == 1024  # Warps cost a transform barriers.
    return RowTiling(columns, programs, min(columns // 128, 4 if few_warps else 8))


@triton.jit
def hadamard(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Apply an unnormalized FWHT. Each stage combines neighbours, then moves that index bit to the top."""
    SIZE: tl.constexpr = x.shape[0]
    for _ in tl.static_range(log2(BLOCK)):
        a, b = tl.split(tl.reshape(x, [SIZE // BLOCK, BLOCK // 2, 2]))
        x = tl.reshape(tl.permute(tl.join(a + b, a - b), [0, 2, 1]), [SIZE])
    return x


@triton.jit
def load_signs(Signs: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if Signs is None:
        return tl.full(columns.shape, 1.0, tl.float32)
    else:
        return tl.load(Signs + columns, columns < WIDTH, 1.0).to(tl.float32)


@triton.jit
def rotate(x: tl.tensor, signs: tl.tensor, BLOCK: tl.constexpr, SIGNS_LAST: tl.constexpr) -> tl.tensor:
    """Apply the signs and an unnormalized Hadamard transform, which scales the norm by `sqrt(BLOCK)`."""
    if SIGNS_LAST:
        x = hadamard(x, BLOCK)
    x *= signs
    if not SIGNS_LAST:
        x = hadamard(x, BLOCK)
    return x


@triton.jit
def half_scale(epilogue: EpilogueArgs, peak: tl.tensor) -> tl.tensor:
    """Return a row's fp16 scale from its largest magnitude before rotation. It is 1 wherever that is safe."""
    bound = peak * epilogue.BLOCK**0.5
    safe = (bound < 60000.0) & ((peak > 1e-3) | (peak < 1e-30))
    return tl.where(safe, 1.0, bound / 32768.0)


@triton.jit
def _round_groups(x: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return int8 codes `[groups, GROUP]` and their scales. A warp reduces integers in one instruction."""
    x = tl.reshape(x, [x.shape[0] // GROUP, GROUP])
    magnitudes = tl.abs(x).to(tl.int32, bitcast=True)  # They sort as their bits do.
    peak = tl.max(magnitudes, 1, keep_dims=True)
    scale = peak.to(tl.float32, bitcast=True) / 127.0
    return tl.floor(x * reciprocal(tl.maximum(scale, 1e-30)) + 0.5).to(tl.int8), scale


@triton.jit
def _store_int8(
    epilogue: EpilogueArgs, x: tl.tensor, row: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr
) -> None:
    UNITS: tl.constexpr = (WIDTH + 63) // 64
    codes, scale = _round_groups(x, 32)
    group, i = start // 32 + tl.arange(0, codes.shape[0])[:, None], tl.arange(0, 32)[None, :]
    unit, run, pair, lane, element = group // 2, group % 2 * 2 + i // 16, i // 8 % 2, i // 2 % 4, i % 2
    at = (run * UNITS + unit) * 16 + lane * 4 + pair * 2 + element
    scatter(epilogue.data + row * 64 * UNITS + at, codes, unit < UNITS)
    scatter_reduced(epilogue.scales + row * 2 * UNITS + group, scale, unit < UNITS, i)


@triton.jit
def _store_swizzled(
    epilogue: EpilogueArgs, x: tl.tensor, row: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr
) -> None:
    codes, scale = _round_groups(x, 256)
    slices, i = start // 256 + tl.arange(0, codes.shape[0])[:, None], tl.arange(0, 256)[None, :]
    scatter(epilogue.data + row * WIDTH + (slices * 256 + swizzled(i)), codes, slices < WIDTH // 256)
    scatter_reduced(epilogue.scales + row + slices * epilogue.stride, scale, slices < WIDTH // 256, i)


@triton.jit
def apply_epilogue(
    epilogue: EpilogueArgs, x: tl.tensor, row: tl.tensor, start: tl.tensor, scale: tl.tensor,
    WIDTH: tl.constexpr, signs: tl.tensor = None,
) -> None:  # fmt: skip
    """Rotate, round and store columns from `start` on. `x` is zero past the row's end; `scale` is fp16's."""
    columns = start + tl.arange(0, x.shape[0])
    if signs is None:
        signs = load_signs(epilogue.signs, columns, WIDTH)
    x = rotate(x, signs, epilogue.BLOCK, epilogue.INVERSE) * epilogue.BLOCK**-0.5
    if epilogue.SWIZZLED:
        _store_swizzled(epilogue, x, row, start, WIDTH)
    elif epilogue.data.dtype.element_ty == tl.int8:
        _store_int8(epilogue, x, row, start, WIDTH)
    else:
        if epilogue.scales is not None:
            x *= 1.0 / scale
            tl.store(epilogue.scales + row, scale, start == 0)
        tl.store(epilogue.data + row * epilogue.stride + columns, x, columns < WIDTH)
