"""Moves a case's tensors to and from any back end. PyTorch's own may hold float64, for the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringlet.backends.base import Backend
from ringlet.backends.common.backend import TorchBackend
from ringlet.backends.common.context import as_array, as_tensor


def to_buffer(backend: Backend, x: Tensor) -> Any:
    if isinstance(backend, TorchBackend):
        return x.to(backend.device.place, copy=True)
    return backend.constant(as_array(x))


def poisoned(backend: Backend, shape: Sequence[int], dtype: torch.dtype) -> Any:
    if isinstance(backend, TorchBackend):  # This may be too large for the host.
        return torch.full(shape, torch.nan, dtype=dtype, device=backend.device.place)
    return to_buffer(backend, torch.full(shape, torch.nan, dtype=dtype))


def to_tensor(backend: Backend, buffer: Any) -> Tensor:
    return buffer if isinstance(buffer, Tensor) else as_tensor(backend.download(buffer)())
