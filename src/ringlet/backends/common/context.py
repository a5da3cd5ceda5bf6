"""The store and the context of the back ends whose buffers are PyTorch tensors."""

import math
import warnings
from collections.abc import Sequence
from functools import cache
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.common.device import Device
from ringlet.backends.common.store import BaseContext, BaseStore
from ringlet.quant import DType, Packed
from ringlet.quant.arrays import Array, dtype_name, numpy_dtype
from ringlet.weights import Rotation

TensorList = Sequence[Tensor]


def torch_dtype(dtype: DType | str) -> torch.dtype:
    return cast(torch.dtype, getattr(torch, dtype))


def as_tensor(x: Array) -> Tensor:
    """Share an array's memory. PyTorch warns of a file's read-only map, which no kernel writes."""
    if isinstance(x, Tensor):
        return x
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        if x.dtype.names:
            return torch.from_numpy(x.view(f"i{x.itemsize}")).view(torch_dtype(dtype_name(x.dtype)))
        return torch.from_numpy(x)


class _Memory:
    """A tensor as NumPy's array interface describes it. `Tensor.numpy` would forbid resizing it later."""

    def __init__(self, x: Tensor) -> None:
        self._kept, size = x, x.itemsize
        data, strides = (x.data_ptr() or 64, False), tuple([stride * size for stride in x.stride()])
        self.__array_interface__ = {
            "shape": x.shape,
            "typestr": f"|V{size}",
            "data": data,
            "strides": strides,
        }


def as_array(x: Tensor) -> np.ndarray:
    """Invert `as_tensor`."""
    if x.numel() and not x.is_cpu:
        raise ValueError(f"A CPU kernel was given a tensor on {x.device}")
    return np.asarray(_Memory(x)).view(_numpy_dtype(x.dtype))


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return numpy_dtype(str(dtype).removeprefix("torch."))


def in_torch(packed: Packed) -> Packed:
    return Packed(packed.type, as_tensor(packed.blocks))


class Store(BaseStore):
    """One model's weights and constants on a device, each made once, and the scratch that its ops share."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.place = device.place
        self._scratch = torch.empty(0, dtype=torch.uint8, device=device.place)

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


Context = BaseContext[Device, Store]
