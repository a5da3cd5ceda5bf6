"""A batched solver for small lower-triangular systems."""

from typing import Any

import torch
from torch import Tensor

from ringlet.backends.registry import library_of
from ringlet.errors import InputError
from ringlet.ops.public.checks import check_shape, check_tensor
from ringlet.ops.public.no_gradient import raise_on_backward


def solve_tri(a: Tensor, b: Tensor, *, unit_diagonal: bool = False) -> Tensor:
    """Solve `a @ x = b` for `x`, given `a [..., n, n]` and `b [..., n, k]` whose leading axes broadcast.

    What lies above the diagonal is ignored; with `unit_diagonal`, so is the diagonal.
    """
    check_tensor("a", a, shape=["...", "n", "n"])
    n = a.shape[-1]
    check_shape("a", a.shape, ["...", n, n])
    check_tensor("b", b, dtypes=[a.dtype], shape=["...", n, "k"], device=a.device)
    for ours, theirs in zip(a.shape[:-2][::-1], b.shape[:-2][::-1], strict=False):
        if ours != theirs and ours != 1 and theirs != 1:
            raise InputError(f"`b` of {list(b.shape)} does not broadcast against `a` of {list(a.shape)}.")
    return _solve_tri(a, b, unit_diagonal)


def _new_solution(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return b.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))


@torch.library.custom_op("ringlet::solve_tri", mutates_args=())
def _solve_tri(a: Tensor, b: Tensor, unit_diagonal: bool) -> Tensor:
    x = _new_solution(a, b)
    if x.numel():
        library_of(b).solve_tri(a, b, x, unit_diagonal)
    return x


_solve_tri.register_fake(_new_solution)
raise_on_backward(_solve_tri, "solve_tri")
