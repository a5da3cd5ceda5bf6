"""What a lowering is given besides its inputs and outputs."""

import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.base import Batch, Program, SamplingTable
from ringlet.backends.common.device import Device
from ringlet.graph.ops.base import Op
from ringlet.graph.ops.elementwise import Elementwise
from ringlet.quant import DType, Packed
from ringlet.quant.arrays import Array
from ringlet.weights import Rotation

TensorList = Sequence[Tensor]
T = TypeVar("T")


def torch_dtype(dtype: DType | str) -> torch.dtype:
    return cast(torch.dtype, getattr(torch, dtype))


def as_tensor(x: Array) -> Tensor:
    """Share an array's memory. PyTorch warns of a file's read-only map, which no kernel writes."""
    if isinstance(x, Tensor):
        return x
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(x)


def in_torch(packed: Packed) -> Packed:
    return Packed(packed.type, as_tensor(packed.blocks))


class Store:
    """One model's weights and constants on a device, each made once, and the scratch that its ops share."""

    def __init__(self, device: Device) -> None:
        self.place = device.place
        self._kept: dict[Hashable, Any] = {}
        self._scratch = torch.empty(0, dtype=torch.uint8, device=device.place)

    def keep(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        return cast(T, self._kept[key])

    def constant(self, array: np.ndarray) -> Tensor:
        """Upload an array once. Arrays have no hash, so each is kept alive under its id."""
        return self.keep(id(array), lambda: (array, as_tensor(array).to(self.place)))[1]

    def signs(self, rotation: Rotation | None) -> Tensor | None:
        """Return a rotation's signs as int8 on the device, if it has any."""
        if not rotation or not (raw := rotation.signs):
            return None
        return self.keep(raw, lambda: torch.frombuffer(bytearray(raw), dtype=torch.int8).to(self.place))

    def scratch(self, *buffers: tuple[Sequence[int], torch.dtype]) -> list[Tensor]:
        """Return buffers of these shapes and types, which last through one op's launches."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in buffers]
        padded = [-(-size // 256) * 256 for size in sizes]
        if sum(padded) > len(self._scratch):
            self._scratch = self._scratch.new_empty(sum(padded))
        places = self._scratch[: sum(padded)].split(padded)
        parts = (place[:size] for place, size in zip(places, sizes, strict=True))
        return [part.view(dtype).view(shape) for part, (shape, dtype) in zip(parts, buffers, strict=True)]


@dataclass(frozen=True)
class Context:
    """`Bindings` as PyTorch tensors, with the device's facts."""

    device: Device
    store: Store
    batch: Batch
    caches: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    sampling: SamplingTable | None = None
    offloads: Mapping[Op, Program] = field(default_factory=dict)

    def constant(self, array: np.ndarray | None) -> Tensor | None:
        return None if array is None else self.store.constant(array)

    def with_fixed_row(self, op: Elementwise, inputs: TensorList) -> TensorList:
        """Put the op's fixed row, if it has one, before its inputs."""
        return (self.store.constant(op.fixed.values).expand(inputs[0].shape), *inputs) if op.fixed else inputs

    def for_window(self, window: int | None) -> Self:
        """Return the context of a layer that may have a sliding window, and so a pool of its own."""
        return replace(self, batch=self.batch.sliding) if window and self.batch.sliding else self
