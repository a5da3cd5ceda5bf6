"""The one layout in which a WebGPU device holds a weight matrix. `restore` inverts `repack.wgsl`.

Four rows form a *quad*, and are the fastest axis of every plane, so that a vec4 holds the same word of four
rows and one decoder serves all four. A quad's planes lie end to end. A *unit* is 32 columns. Planes of codes
are `[words of a unit, units, 4]`, so that adjacent threads, which take adjacent units, read adjacent words.
A shift and a mask of such a word give four adjacent columns, a byte each. Floats and base-3 codes are
`[words, 4]`. Base-3 digit `d` of a word's byte `b` is column `4 d + b` of its twenty.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ringlet.quant import Coding, Packed, Planes, ScaleFormat, WeightType
from ringlet.quant.bits import field_widths, unpack, unpack_trits

UNIT, QUAD = 32, 4
TRITS_IN_WORD = 20


class Section(NamedTuple):
    """A plane's part of a quad. `start` and `size` count 32-bit words."""

    start: int
    size: int
    bits: int  # of one value


class QuadLayout(NamedTuple):
    words: int  # in a quad
    sections: tuple[tuple[str, Section], ...]


@cache
def layout_of(kind: WeightType, width: int) -> QuadLayout:
    sections, start = [], 0
    for name, bits, count in _planes(kind, -(-width // UNIT) * UNIT):
        sections.append((name, Section(start, -(-QUAD * count * bits // 128) * 4, bits)))
        start += sections[-1][1].size
    return QuadLayout(start, tuple(sections))


def _planes(kind: WeightType, width: int) -> Iterator[tuple[str, int, int]]:
    """Yield each plane's name, the bits of a value, and the values in a row."""
    if kind.dtype is not None:
        yield "codes", 8 * kind.block_bytes, width
        return
    if kind.grid:
        yield "codes", 8, width // kind.grid.span
        yield from [("high_codes", kind.bits - 8, width // kind.grid.span)] * (kind.bits > 8)
        yield from [("signs", 1, width)] * kind.grid.has_signs
    elif kind.coding == Coding.TRITS:
        yield "codes", 32, -(-width // TRITS_IN_WORD)
    else:
        yield from ((f"codes{bits}", bits, width) for bits in field_widths(kind.bits))
    for name in ("scales", "mins")[: 1 + kind.has_min]:
        yield name, 16 if kind.scale_format == ScaleFormat.FP16 else 8, width // kind.scale_span
        yield from [(f"group_{name}", kind.group_bits, width // kind.group)] * bool(kind.group_bits)


def restore(quads: np.ndarray, kind: WeightType, rows: int, width: int) -> Packed:
    units, values = -(-width // UNIT), dict[str, Any]()
    counts = {name: count for name, _, count in _planes(kind, units * UNIT)}
    for name, (start, _, bits) in layout_of(kind, width).sections:
        data = quads[:, start:].view(np.uint8)[:, : QUAD * counts[name] * bits // 8].copy()
        if name.startswith(("codes", "signs")):
            in_order = kind.dtype is not None or kind.coding == Coding.TRITS
            words = data.view(np.uint32).reshape(len(quads), -1, 1 if in_order else units, QUAD)
            values[name] = words.transpose(0, 3, 2, 1).reshape(QUAD * len(quads), -1).copy().view(np.uint8)
        else:
            numbers = data.view(np.float16) if bits == 16 else unpack(data, bits)
            values[name] = (
                numbers.reshape(len(quads), -1, QUAD).swapaxes(1, 2).reshape(QUAD * len(quads), -1).copy()
            )
    if kind.dtype is not None:
        return Packed(kind, values["codes"][:rows, : kind.nbytes(width)])
    if kind.coding == Coding.TRITS:
        digits = unpack_trits(values["codes"].reshape(QUAD * len(quads), -1, 4))
        values["codes"] = np.stack(digits, 2).reshape(QUAD * len(quads), -1)[:, :width]
    elif not kind.grid:
        fields = {bits: unpack(values.pop(f"codes{bits}"), bits, 4) for bits in field_widths(kind.bits)}
        values["codes"] = sum(field << sum(b for b in fields if b > bits) for bits, field in fields.items())
    elif kind.bits > 8:
        values["codes"] = values["codes"] | values.pop("high_codes").astype(np.int16) << 8
    return Packed(kind, kind.join(Planes(**values))[:rows])
