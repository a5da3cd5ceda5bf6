"""What stands between a caller's tensors and a kernel."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ringlet.device import Device, device_of
from ringlet.ops.op import Launch
from ringlet.progress import note


def device_for(x: Tensor) -> Device:
    return _without_overlap(device_of(x.device))


@cache
def _without_overlap(device: Device) -> Device:
    """Kernels read weights and tables before they await the previous launch, which here may write them."""
    return replace(device, overlaps_launches=False)


def kernels_of(device: Device, op: str) -> Any:
    """An op's `gpu.py` or `cpu.py`, which bind a caller's tensors by functions of the same names."""
    return import_module(f"ringlet.ops.{op}.{'gpu' if device.kernels == 'triton' else 'cpu'}")


def run(device: Device, launches: Iterable[Launch]) -> None:
    """On the current stream of the tensors' GPU, which need not be the current GPU."""
    with torch.cuda.device(device.place if device.is_gpu else -1):
        for launch in launches:
            launch()


def kernel_serves(device: Device, within_limit: bool, limit: str) -> bool:
    """Past a kernel's limit a GPU runs plain PyTorch, and says so once. The CPU's kernels have none."""
    if device.kernels == "triton" and not within_limit:
        _note_fallback(limit)
        return False
    return device.kernels != "reference"


@cache
def _note_fallback(limit: str) -> None:
    note(f"ringlet.ops: {limit}; falling back to slower PyTorch code.")


def has_rows(x: Tensor) -> bool:
    """Whether `x` can be viewed as evenly spaced rows, each of them contiguous."""
    leading = [(step, size) for step, size in zip(x.stride()[:-1], x.shape[:-1], strict=True) if size > 1]
    even = all(outer == step * size for (outer, _), (step, size) in pairwise(leading))
    return even and (x.stride(-1) == 1 or x.shape[-1] == 1)


def as_rows(x: Tensor) -> Tensor:
    """`[rows, width]` as kernels read it. Only strides that `has_rows` refuses cost a copy."""
    return (x if has_rows(x) else x.contiguous()).view(-1, x.shape[-1])
