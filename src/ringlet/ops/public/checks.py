"""Checks of arguments. Each error names the argument, and `torch.compile` traces through all of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringlet.errors import InputError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def check_tensor(
    name: str,
    x: Tensor,
    *,
    dtypes: Sequence[torch.dtype] = FLOATS,
    shape: Sequence[int | str] | None = None,
    device: torch.device | None = None,
) -> None:
    """Check dtype, shape and device. A word in `shape` matches any size, and a leading "..." any axes."""
    if not isinstance(x, Tensor):
        raise TypeError(f"`{name}` must be a tensor, not {type(x).__name__}.")
    if x.dtype not in dtypes:
        raise InputError(f"`{name}` must be {' or '.join(map(str, dtypes))}, not {x.dtype}.")
    if shape is not None:
        check_shape(name, x.shape, shape)
    if device is not None:
        check_device(name, x.device, device)


def check_like(name: str, x: Tensor, model: Tensor) -> None:
    check_tensor(name, x, dtypes=[model.dtype], shape=model.shape, device=model.device)


def check_shape(name: str, actual: Sequence[int], wanted: Sequence[int | str]) -> None:
    open_ended = len(wanted) > 0 and isinstance(wanted[0], str) and wanted[0] == "..."
    fits = len(actual) >= len(wanted) - 1 if open_ended else len(actual) == len(wanted)
    for size, wanted_size in zip(actual[::-1], wanted[::-1], strict=False):
        fits = fits and (isinstance(wanted_size, str) or size == wanted_size)
    if not fits:
        raise InputError(f"`{name}` must have the shape [{', '.join(map(str, wanted))}], not {list(actual)}.")


def check_device(name: str, actual: torch.device, wanted: torch.device) -> None:
    if actual != wanted:
        raise InputError(f"`{name}` is on {actual}; move it to {wanted}, where the other arguments are.")


def check_block(name: str, block: int, width: int) -> None:
    """Check that `block` is a valid size for a Hadamard transform along an axis of `width`."""
    if not isinstance(block, int | torch.SymInt) or isinstance(block, bool):
        raise TypeError(f"`{name}` must be an integer, not {type(block).__name__}.")
    if block < 1 or block & (block - 1) or width % block:
        raise InputError(f"`{name}` must be a power of two that divides the last axis, {width}, not {block}.")
