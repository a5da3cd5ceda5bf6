"""Views of a caller's tensors as the `[rows, width]` that kernels read and write."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor


def has_rows(x: Tensor) -> bool:
    """Tell whether `x` can be viewed as evenly spaced rows, each of them contiguous."""
    leading = [(step, size) for step, size in zip(x.stride()[:-1], x.shape[:-1], strict=True) if size > 1]
    even = all(outer == step * size for (outer, _), (step, size) in pairwise(leading))
    return even and (x.stride(-1) == 1 or x.shape[-1] == 1)


def as_rows(x: Tensor) -> Tensor:
    """View `x` as `[rows, width]`. Only strides that `has_rows` refuses cost a copy."""
    return (x if has_rows(x) else x.contiguous()).view(-1, x.shape[-1])


def by_vectors(x: Tensor) -> Tensor:
    """Return `x` with strides that are whole head vectors, as attention needs. Other strides cost a copy."""
    whole = x.stride(3) == 1 and all(stride % x.shape[3] == 0 for stride in x.stride()[:3])
    return x if whole else x.clone(memory_format=torch.contiguous_format)


@contextmanager
def writing_rows(out: Tensor) -> Iterator[Tensor]:
    """Yield `out` as `[rows, width]` for a kernel: a view, or else a buffer that is then copied into it."""
    target = out if has_rows(out) else out.new_empty(out.shape)
    yield target.view(-1, out.shape[-1])
    if target is not out:
        out.copy_(target)
    torch.autograd.graph.increment_version(out)
