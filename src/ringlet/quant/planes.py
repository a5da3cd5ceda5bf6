"""The one form that every block type splits into."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Planes(NamedTuple):
    """weight = (code - zero) * scale * group_scale - min * group_min, without the planes that are None."""

    codes: Tensor  # uint8 [rows, width], in the weights' own order
    scales: Tensor  # fp16 [rows, width / block]
    mins: Tensor | None = None  # fp16 [rows, width / block]
    group_scales: Tensor | None = None  # int8 [rows, width / group]
    group_mins: Tensor | None = None  # int8 [rows, width / group]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Planes":
        codes, scales, *optional = self
        return Planes(
            function(codes),
            function(scales),
            *(None if plane is None else function(plane) for plane in optional),
        )
