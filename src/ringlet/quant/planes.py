"""The one form that every block type splits into."""

from typing import NamedTuple

from torch import Tensor


class Planes(NamedTuple):
    """weight = value(code) * scale * group_scale - min * group_min, without the planes that are None."""

    codes: Tensor  # uint8 [rows, width] in the weights' own order, or a grid's indices [rows, width / span]
    scales: Tensor  # fp16 [rows, width / block], or bytes in the type's `scale_format`
    mins: Tensor | None = None  # fp16 [rows, width / block]
    group_scales: Tensor | None = None  # int8 [rows, width / group]
    group_mins: Tensor | None = None  # int8 [rows, width / group]
    signs: Tensor | None = None  # uint8 [rows, width / 8]: a set bit negates a grid's value
