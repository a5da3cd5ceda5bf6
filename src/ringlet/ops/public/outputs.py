"""Checks a caller's `out` tensors. Kernels write them directly, outside `torch.library` and autograd."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ringlet.errors import InputError
from ringlet.ops.public.checks import check_like


def check_output(
    name: str, out: Tensor, inputs: Mapping[str, Tensor], apart: Mapping[str, Tensor | None]
) -> None:
    """Check that `out` is like the `inputs`, and overlaps nothing unless it is exactly one of them."""
    check_like(name, out, next(iter(inputs.values())))
    others = {other: x for other, x in {**inputs, **apart}.items() if x is not None}
    if torch.is_grad_enabled() and any(x.requires_grad for x in (out, *others.values())):
        raise InputError(f"`{name}` has no gradient; leave it out, or call under torch.no_grad().")
    if torch.compiler.is_compiling() or out.numel() == 0 or out.is_meta:  # There are no addresses.
        return
    if _repeats_elements(out):
        raise InputError(f"`{name}` overlaps itself; pass a tensor whose elements are all distinct.")
    for other, x in others.items():
        if _may_overlap(out, x) and not (other in inputs and _same_elements(out, x)):
            remedy = "that very tensor, or separate memory" if other in inputs else "separate memory"
            raise InputError(f"`{name}` overlaps `{other}`; pass {remedy}.")


def _axes(x: Tensor) -> list[tuple[int, int]]:
    """Return the stride in bytes and the size of each axis that has more than one element."""
    return [(step * x.itemsize, size) for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def _reach(axes: list[tuple[int, int]], itemsize: int) -> int:
    return sum(step * (size - 1) for step, size in axes) + itemsize


def _repeats_elements(x: Tensor) -> bool:
    axes = sorted(_axes(x))
    return any(step < _reach(axes[:i], x.itemsize) for i, (step, _) in enumerate(axes))


def _same_elements(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and _axes(a) == _axes(b)


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    """Tell whether two views may share memory. Interleaved ones, such as two halves of each row, do not."""
    gap = b.data_ptr() - a.data_ptr()
    if gap >= _reach(_axes(a), a.itemsize) or -gap >= _reach(_axes(b), b.itemsize):
        return False
    for period in {step for step, _ in _axes(a)}:
        ours, theirs = (_reach([axis for axis in _axes(x) if axis[0] % period], x.itemsize) for x in (a, b))
        if ours <= gap % period <= period - theirs:
            return False
    return True
