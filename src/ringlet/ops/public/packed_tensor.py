"""`ringlet.quantize`, and the tensor that it returns."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.common.kv_cache import pack_codes, unpack_codes
from ringlet.backends.registry import library_at
from ringlet.errors import InputError
from ringlet.ops.public.checks import check_block, check_tensor
from ringlet.quant import TYPES, DType, Packed, Planes, WeightType, quantizers
from ringlet.quant.cache_types import CACHE_TYPES
from ringlet.quant.quantizers import QUANTIZERS
from ringlet.weights import Rotation

SLICE_WEIGHTS = 1 << 24  # weights converted at a time
ATTENDED_TYPES = {name: CACHE_TYPES[name.lower()] for name in ("Q8_0", "Q4_0")}


@dataclass(frozen=True, eq=False)
class PackedTensor:
    """A tensor whose last axis is quantized in GGUF blocks.

    It holds its values once: a matrix in the order that its device's matmul reads, keys or values (four
    axes) in the order that attention reads, all else as GGUF bytes.
    """

    type: WeightType
    shape: torch.Size
    rotation: Rotation | None
    signs: Tensor | None = field(repr=False)  # the rotation's signs, on the device
    planes: tuple[Tensor | None, ...] = field(repr=False)  # GGUF bytes, matmul planes or KV cache planes

    @classmethod
    def from_blocks(
        cls, kind: WeightType, blocks: Tensor, rotation: Rotation | None, place: torch.device
    ) -> Self:
        shape = torch.Size([*blocks.shape[:-1], blocks.shape[-1] // kind.block_bytes * kind.block])
        signs = None
        if rotation and rotation.signs:
            signs = torch.frombuffer(bytearray(rotation.signs), dtype=torch.int8).to(place)
        if blocks.ndim == 2 and blocks.numel():
            return cls(kind, shape, rotation, signs, library_at(place).make_resident(Packed(kind, blocks)))
        if blocks.ndim == 4 and blocks.numel() and kind.name in ATTENDED_TYPES:
            split = kind.split(blocks.to(place).flatten(0, 2))
            codes, scales = (plane.view(*shape[:3], -1) for plane in (split.codes, split.scales))
            packed_codes = pack_codes(ATTENDED_TYPES[kind.name], codes, scales)
            return cls(kind, shape, rotation, signs, tuple(packed_codes))
        return cls(kind, shape, rotation, signs, (blocks.to(place),))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the tensor as GGUF bytes, so that it loads on any device and in any release."""
        return _from_pickle, (self.type.name, self.blocks, self.rotation)

    @property
    def device(self) -> torch.device:
        assert self.planes[0] is not None
        return self.planes[0].device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of `blocks`. Libraries such as PEFT read it to learn whether a weight holds floats."""
        return torch.uint8

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes if plane is not None)

    @property
    def blocks(self) -> Tensor:
        """The GGUF bytes, uint8 `[..., row_bytes]`, on the tensor's device."""
        if len(self.planes) == 1:
            assert self.planes[0] is not None
            return self.planes[0]
        if len(self.shape) == 4:
            planes = [plane.flatten(0, 2) for plane in self.planes if plane is not None]
            codes = unpack_codes(ATTENDED_TYPES[self.type.name], planes)
            blocks: Tensor = self.type.join(Planes(codes, planes[1]))
            return blocks.view(*self.shape[:3], -1)
        (rows, width), library = self.shape, library_at(self.device)
        step = max(SLICE_WEIGHTS // width, 1)
        slices = (slice(row, min(row + step, rows)) for row in range(0, rows, step))
        return torch.cat(
            [library.restore_rows(self.planes, self.type, width, some).blocks for some in slices]
        )

    def to(self, device: torch.device | str | int) -> Self:
        """Return the same values on another device, repacked for it."""
        if isinstance(device, torch.dtype):
            raise TypeError("`device` must be a device; for another type, quantize `dequantize()` again.")
        place = torch.empty(0, device=device).device  # This resolves "cuda" to "cuda:N".
        if place == self.device:
            return self
        return self.from_blocks(self.type, self.blocks, self.rotation, place)

    def dequantize(self) -> Tensor:
        """Return the values as a new fp32 tensor, with any rotation undone."""
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=torch.float32, device=self.device)
        blocks = self.blocks
        values: Tensor = Packed(self.type, blocks.reshape(-1, blocks.shape[-1])).dequantize()
        if self.rotation:
            values = ungroup(self.rotation.inverse(values), self.rotation.regroup)
        elif self.type.dtype == DType.F32:  # The values are a view of the blocks.
            values = values.clone()
        return values.view(self.shape)


def _from_pickle(type_name: str, blocks: Tensor, rotation: Rotation | None) -> PackedTensor:
    return PackedTensor.from_blocks(TYPES[type_name], blocks, rotation, blocks.device)


def ungroup(x: Tensor, heads: tuple[int, int] | None) -> Tensor:
    """Undo `Rotation.regroup`."""
    if heads is None:
        return x
    key_heads, value_heads = heads
    grouped = torch.unflatten(x, -1, (key_heads, value_heads // key_heads, x.shape[-1] // value_heads))
    return grouped.transpose(-3, -2).flatten(-3)


def quantize(t: Tensor, type: str, *, rotate: int | None = None) -> PackedTensor:
    """Pack the last axis of `t` as the GGUF type of that name, such as "q8_0", on the device of `t`.

    `rotate` first spreads outliers, by fixed signs and a Hadamard transform on blocks of that width.
    `matmul` and `dequantize` undo it.
    """
    check_tensor("t", t, shape=["...", "width"])
    if not isinstance(type, str) or type.upper() not in QUANTIZERS:
        raise InputError(f"`type` must be one of {', '.join(QUANTIZERS)}, not {type!r}.")
    kind, width, rotation = TYPES[type.upper()], t.shape[-1], None
    if width % kind.block:
        raise InputError(f"The last axis of `t` must be a multiple of {kind.block} for {type}, not {width}.")
    if rotate is not None:
        check_block("rotate", rotate, width)
        # numpy never changes RandomState's stream, so a width always gets the same signs.
        signs = np.random.RandomState(0).choice([-1, 1], width).astype(np.int8)
        rotation = Rotation(rotate, signs.tobytes())
    rows = t.detach().reshape(math.prod(t.shape[:-1]), width)
    blocks = rows.new_empty((len(rows), kind.nbytes(width)), dtype=torch.uint8)
    step = max(SLICE_WEIGHTS // max(width, 1), 1)
    for first in range(0, len(rows) if width else 0, step):
        part = rows[first : first + step].float()
        packed = quantizers.quantize(rotation.forward(part) if rotation else part, kind.name)
        blocks[first : first + step] = packed.blocks
    return PackedTensor.from_blocks(kind, blocks.view(*t.shape[:-1], blocks.shape[1]), rotation, t.device)
