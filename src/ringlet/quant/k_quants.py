"""Quantizes to the K-quants, in which each group's scale and min are small integers under its block's.

Each group first gets the real scale and min with the least squared error among several grids. The block's
fp16 factors follow from its largest. Each group then tries the integers on both sides of its real values.

Weights are held as `[group, blocks, groups]`, so that a sum over a group adds whole rows.
"""

from collections.abc import Iterable, Iterator
from itertools import product

import torch
from torch import Tensor

from ringlet.quant.planes import Planes
from ringlet.quant.weight_type import WeightType

CPU_SLICE_WEIGHTS = 1 << 17  # for each thread, so that the search's many passes stay in the L2 cache

# A grid leaves this many steps between its end and a group's outermost weight. A negative margin clips it.
MARGINS = (-0.45, -0.15, 0.15, 0.45)
SYMMETRIC_MARGINS = (-0.6, -0.3, 0.0, 0.3, 0.6, 0.9, 1.2, 1.5)

Trial = tuple[Tensor, Tensor, Tensor]  # each group's squared error, scale and min


def quantize_k(rows: Tensor, kind: WeightType) -> Tensor:
    blocks = rows.reshape(-1, kind.block // kind.group, kind.group)
    step = CPU_SLICE_WEIGHTS * torch.get_num_threads() // kind.block if rows.is_cpu else len(blocks)
    slices = [_planes(some.permute(2, 0, 1).float().contiguous(), kind) for some in blocks.split(step)]
    planes = Planes(*(None if parts[0] is None else torch.cat(parts) for parts in zip(*slices, strict=True)))
    packed: Tensor = kind.join(planes)
    return packed.view(len(rows), -1)


def _planes(x: Tensor, kind: WeightType) -> Planes:
    """Return planes that have one block in each row."""
    _, scales, mins = _best(_affine_fits(x, kind) if kind.has_min else _symmetric_fits(x, kind))
    levels = 1 << kind.layout["group_scales"].bits
    span = (0, levels - 1) if kind.has_min else (-levels // 2, levels // 2 - 1)
    (scale_unit, scale_choices), (min_unit, min_choices) = (
        _two_levels(scales, *span),
        _two_levels(mins, *span),
    )

    def trial(scale: Tensor, low: Tensor) -> Trial:
        step, shifted = scale * scale_unit, x + low * min_unit
        return _codes(shifted, step, kind).mul_(step).sub_(shifted).square_().sum(0), scale, low

    choices = product(scale_choices, min_choices if kind.has_min else min_choices[:1])
    _, scales, mins = _best(trial(*choice) for choice in choices)
    codes = _codes(x + mins * min_unit, scales * scale_unit, kind) + kind.zero
    planes = Planes(
        codes.to(torch.uint8).permute(1, 2, 0).flatten(1), scale_unit.half(), group_scales=scales.char()
    )
    return planes._replace(mins=min_unit.half(), group_mins=mins.char()) if kind.has_min else planes


def _symmetric_fits(x: Tensor, kind: WeightType) -> Iterator[Trial]:
    """Fit `code * scale`. The largest weight goes to the negative side, which has one more code."""
    low, high = x.amin(0), x.amax(0)
    peak, energy = torch.where(high > -low, high, low), x.square().sum(0)
    for margin in SYMMETRIC_MARGINS:
        codes = _codes(x, peak / (margin - kind.zero), kind)
        products = (codes * x).sum(0)
        scale = products / codes.square_().sum(0).clamp_min(1)
        yield energy - scale * products, scale, torch.zeros_like(scale)


def _affine_fits(x: Tensor, kind: WeightType) -> Iterator[Trial]:
    """Fit `code * scale - min` by linear regression. The format has no negative min."""
    low, mean = x.amin(0).clamp_max(0), x.mean(0)
    raised, centred, extent = x - low, x - mean, x.amax(0) - low
    energy, top, count = centred.square().sum(0), (1 << kind.bits) - 1, len(x)
    for below, above in product(MARGINS, MARGINS):
        codes = torch.addcmul(x.new_tensor(below), raised, _inverse(extent / (top - below - above)))
        codes = codes.round_().clamp_(0, top)
        products, code_mean = (codes * centred).sum(0), codes.sum(0) / count
        squares = codes.square_().sum(0)
        variance = squares - count * code_mean.square()
        scale = products / variance.clamp_min(0.5)
        through_zero = (products + count * code_mean * mean) / squares.clamp_min(1)
        scale = torch.where(scale * code_mean < mean, through_zero, scale)
        offset = (scale * code_mean - mean).clamp_min(0)
        bias = scale * code_mean - offset - mean
        yield energy - scale * (2 * products - scale * variance) + count * bias.square(), scale, offset


def _two_levels(values: Tensor, least: int, most: int) -> tuple[Tensor, list[Tensor]]:
    """Return each block's fp16 unit, and the multiples of it just below and above each value."""
    peak = values.gather(-1, values.abs().argmax(-1, keepdim=True))
    exact = peak / (least or most)
    unit = exact.half().float()
    # A subnormal unit is coarse, and one that was rounded down would cut the largest scales short.
    unit = torch.where(unit.abs() < 0.99 * exact.abs(), unit + exact.sign() * 2**-24, unit)
    below = (values * _inverse(unit)).floor_()
    return unit, [below.clamp(least, most), (below + 1).clamp(least, most)]


def _codes(x: Tensor, step: Tensor, kind: WeightType) -> Tensor:
    """Round to the nearest multiple of `step` that a code can stand for."""
    return (x * _inverse(step)).round_().clamp_(-kind.zero, (1 << kind.bits) - 1 - kind.zero)


def _inverse(x: Tensor) -> Tensor:
    return x.reciprocal().nan_to_num_(0, 0, 0)


def _best(trials: Iterable[Trial]) -> Trial:
    errors, scales, mins = map(torch.stack, zip(*trials, strict=True))
    least, at = errors.min(0, keepdim=True)
    return least[0], scales.gather(0, at)[0], mins.gather(0, at)[0]
