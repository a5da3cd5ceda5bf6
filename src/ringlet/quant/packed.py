"""A matrix in the blocks that its file stores."""

from dataclasses import dataclass

from ringlet.quant.arrays import Array, DType, astype, bitcast, flatten, namespace, unflatten
from ringlet.quant.weight_type import WeightType, e4m3_magnitude


@dataclass(frozen=True, eq=False)
class Packed:
    type: WeightType
    blocks: Array  # uint8 [rows, row_bytes]

    @property
    def rows(self) -> int:
        return len(self.blocks)

    @property
    def width(self) -> int:
        return int(self.blocks.shape[1]) // self.type.block_bytes * self.type.block

    @property
    def nbytes(self) -> int:
        return self.rows * int(self.blocks.shape[1])

    def __getitem__(self, rows: slice | Array) -> "Packed":
        """Select rows. A slice shares the bytes; an array of row numbers copies them."""
        return Packed(self.type, self.blocks[rows])

    def dequantize(self) -> Array:
        """Return float32 `[rows, width]`. For F32 that is a view of `blocks`, which may be read-only."""
        if self.type.dtype is not None:
            return _widen(self.blocks, self.type.dtype)
        kind, planes = self.type, self.type.split(self.blocks)
        values, group_scales = astype(kind.integers(planes), "float32"), planes.group_scales
        if kind.grid and group_scales is not None:
            group_scales = astype(2 * group_scales + 1, "float32") * kind.grid_factor
        groups = unflatten(values, -1, kind.group)
        groups *= _per_group(kind.scale_format.widen(planes.scales), group_scales)
        if planes.mins is not None:
            groups -= _per_group(planes.mins, planes.group_mins)
        return flatten(groups)


def _widen(blocks: Array, dtype: DType) -> Array:
    """Widen float bytes to float32. NumPy has neither bf16 nor fp8, so their bits are moved by hand."""
    if dtype == DType.BF16:
        return bitcast(astype(bitcast(blocks, "int16"), "int32") << 16, "float32")
    if dtype == DType.F8_E4M3:
        xp, sizes = namespace(blocks), e4m3_magnitude(blocks)
        return xp.where((blocks & 0x7F) == 0x7F, xp.nan, xp.where(blocks > 0x7F, -sizes, sizes))
    return astype(bitcast(blocks, dtype), "float32")


def _per_group(of_blocks: Array, of_groups: Array | None) -> Array:
    """Multiply out the two levels of a scale or a min, as float32 `[rows, groups, 1]`."""
    factors = astype(of_blocks, "float32")[..., None]
    if of_groups is None:
        return factors
    return flatten(factors * unflatten(of_groups, of_blocks.shape[-1], -1))[..., None]
