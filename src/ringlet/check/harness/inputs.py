"""Seeded inputs for the cases."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.base import ScheduledSeq
from ringlet.backends.common.context import torch_dtype
from ringlet.graph.ops.norm import RMSNormWeight
from ringlet.graph.ops.state import count_pages
from ringlet.quant import TYPES, Packed, Planes, ScaleFormat
from ringlet.weights import Matrix, Rotation

SLOTS, PAGES_EACH = 20, 10

Step = tuple[Sequence[ScheduledSeq], Sequence[ScheduledSeq]]  # a step's decodes and prefills


def normal(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def parameter(*shape: int, seed: int = 0) -> np.ndarray:
    """Return `normal` as the NumPy array that an op holds."""
    return normal(*shape, seed=seed).numpy()


def _nearest(scales: Tensor, scale_format: ScaleFormat) -> Tensor:
    if scale_format == ScaleFormat.FP16:
        return scales.half()
    rising: Tensor = scale_format.widen(torch.arange(256, dtype=torch.uint8)).cummax(0).values
    return torch.searchsorted(rising, scales).byte()


@cache
def random_packed(type_name: str, rows: int, width: int, seed: int = 0) -> Packed:
    """Make random weights in which every code and integer scale occurs, and rows have about unit length."""
    kind, generator = TYPES[type_name], torch.Generator().manual_seed(seed)
    if kind.dtype is not None:
        floats = (normal(rows, width, seed=seed) * width**-0.5).to(torch_dtype(kind.dtype))
        return Packed(kind, floats.view(torch.uint8))
    size = rows, kind.nbytes(width)
    planes = kind.split(torch.randint(256, size, dtype=torch.uint8, generator=generator))

    def with_scales(size: float) -> Planes:
        scales, mins = size * (0.75 + torch.rand(2, *planes.scales.shape, generator=generator) / 2)
        mins *= 2 ** (kind.bits - 1)  # This centres the weights on zero.
        scales = _nearest(scales, kind.scale_format)
        return planes._replace(scales=scales, mins=mins.half() if kind.has_min else None)

    length = float(Packed(kind, kind.join(with_scales(1.0)))[:8].dequantize().norm(dim=-1).mean())
    return Packed(kind, kind.join(with_scales(1 / length)))


def random_matrix(
    type_name: str, rows: int, width: int, rotation: Rotation | None = None, seed: int = 0
) -> Matrix:
    return Matrix((random_packed(type_name, rows, width, seed),), rotation)


def random_rotation(width: int, block: int, regroup: tuple[int, int] | None = None) -> Rotation:
    return Rotation(block, random_signs(width).to(torch.int8).numpy().tobytes(), regroup)


def random_gain(width: int, seed: int = 0) -> RMSNormWeight:
    return RMSNormWeight(1 + 0.3 * parameter(width, seed=seed), 1e-6)


def random_signs(width: int) -> Tensor:
    return normal(width, seed=7).sign()


def lower_triangular(count: int, n: int) -> Tensor:
    diagonal = (1 + normal(count, n, seed=2).abs()) * normal(count, n, seed=3).sign()
    return normal(count, n, n).tril(-1) / math.sqrt(n) + diagonal.diag_embed()


def delta_inputs(
    batch: int, tokens: int, key_heads: int, value_heads: int, key_dim: int, value_dim: int,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Return q, k, v, g and beta. The decay is slow, so that the initial state still matters at the end."""
    q, k = (normal(batch, tokens, key_heads, key_dim, seed=seed).to(dtype) for seed in (1, 2))
    v = normal(batch, tokens, value_heads, value_dim, seed=3).to(dtype)
    g, beta = (normal(batch, tokens, value_heads, seed=seed).sigmoid() for seed in (4, 5))
    return q, k, v, -0.03 * g, beta.to(dtype)


def chunk(slot: int, count: int = 1, past: int = 0, *, write_slot: int | None = None) -> ScheduledSeq:
    """Schedule `count` tokens of the sequence in `slot`. Its pages are neither in order nor adjacent."""
    pages = [page * SLOTS + slot for page in reversed(range(max(count_pages(past + count), PAGES_EACH)))]
    tokens = [(7 * position + slot) % 11 for position in range(past, past + count)]
    return ScheduledSeq(tokens, past, pages, slot, slot if write_slot is None else write_slot)


def rows(count: int) -> list[Step]:
    """Return one step of `count` rows: a decode if there is one row, or else a prefill."""
    return [([chunk(0)], [])] if count == 1 else [([], [chunk(0, count)])]
