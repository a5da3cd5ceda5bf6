"""The common representation that every block type splits into."""

from typing import NamedTuple

from ringlet.quant.arrays import Array


class Planes(NamedTuple):
    """weight = value(code) * scale * group_scale - min * group_min, without the planes that are None."""

    codes: Array  # uint8 [rows, width] in the weights' own order, or a grid's indices [rows, width / span]
    scales: Array  # fp16 [rows, width / block], or bytes in the type's `scale_format`
    mins: Array | None = None  # fp16 [rows, width / block]
    group_scales: Array | None = None  # int8 [rows, width / group]
    group_mins: Array | None = None  # int8 [rows, width / group]
    signs: Array | None = None  # uint8 [rows, width / 8]: a set bit negates a grid's value
