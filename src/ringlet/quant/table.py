"""The weight types that Ringlet reads. A new one is an entry here."""

from ringlet.quant.arrays import DType
from ringlet.quant.grids import Grid
from ringlet.quant.layout import Bytes, Plane, Trits, half, scattered
from ringlet.quant.weight_type import ScaleFormat, WeightType

NONLINEAR = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
IQ1_LEVELS = -7, 1, 9, 0, -9, -1, 7, 0  # in eighths: -1, 0 and 1, with an eighth more or less


def _signed(*sizes: int) -> tuple[int, ...]:
    return *sizes, *(-size for size in sizes)


FP4 = _signed(0, 1, 2, 3, 4, 6, 8, 12)
IQ2_LEVELS = _signed(8, 25, 43, 0)

# Eight 6-bit scales and mins in 12 bytes. Those of groups 4 to 7 have their low four bits in the last four
# bytes, and their high two in the spare bits of the first eight.
K_SIDES = {"scales": half(0), "mins": half(2)} | {
    name: Plane(
        scattered(4, early, 0, (4, 8)) + scattered(4, 12, nibble, (4, 8)),
        scattered(2, early, 4, (4, 8)) + scattered(2, early, 6, (4, 8)),
    )
    for name, early, nibble in (("group_scales", 4, 0), ("group_mins", 8, 4))
}

# fmt: off
ENTRIES = (
    WeightType("F32", 0, 1, 4, DType.F32),
    WeightType("F16", 1, 1, 2, DType.F16),
    WeightType("BF16", 30, 1, 2, DType.BF16),
    WeightType("F8_E4M3", 43, 1, 1, DType.F8_E4M3),

    WeightType("Q8_0", 8, 32, 34, group=32, zero=128, layout={
        "scales": half(0), "codes": Plane(Bytes(2, 34), plus=128)}),
    WeightType("Q5_1", 7, 32, 24, group=32, layout={
        "scales": half(0), "mins": half(2, negated=True),
        "codes": Plane(Bytes(8, 24, 4, 16), Bytes(4, 8, 1))}),
    WeightType("Q5_0", 6, 32, 22, group=32, zero=16, layout={
        "scales": half(0), "codes": Plane(Bytes(6, 22, 4, 16), Bytes(2, 6, 1))}),
    WeightType("Q4_1", 3, 32, 20, group=32, layout={
        "scales": half(0), "mins": half(2, negated=True), "codes": Plane(Bytes(4, 20, 4, 16))}),
    WeightType("Q4_0", 2, 32, 18, group=32, zero=8, layout={
        "scales": half(0), "codes": Plane(Bytes(2, 18, 4, 16))}),

    WeightType("Q6_K", 14, 256, 210, group=16, zero=32, layout={
        "codes": Plane(Bytes(0, 128, 4, 64), Bytes(128, 192, 2, 32)),
        "group_scales": Plane(Bytes(192, 208)), "scales": half(208)}),
    WeightType("Q5_K", 13, 256, 176, group=32, layout={
        **K_SIDES, "codes": Plane(Bytes(48, 176, 4, 32), Bytes(16, 48, 1, 32))}),
    WeightType("Q4_K", 12, 256, 144, group=32, layout={
        **K_SIDES, "codes": Plane(Bytes(16, 144, 4, 32))}),
    WeightType("Q3_K", 11, 256, 110, group=16, zero=4, layout={
        "codes": Plane(Bytes(32, 96, 2, 32), Bytes(0, 32, 1, 32)),
        "group_scales": Plane(Bytes(96, 104, 4, 8), Bytes(104, 108, 2, 4), plus=-32), "scales": half(108)}),
    WeightType("Q2_K", 10, 256, 84, group=16, layout={
        "group_scales": Plane(scattered(4, 0, 0, (16, 8))), "group_mins": Plane(scattered(4, 0, 4, (16, 8))),
        "codes": Plane(Bytes(16, 80, 2, 32)), "scales": half(80), "mins": half(82)}),

    WeightType("IQ4_NL", 20, 32, 18, group=32, levels=NONLINEAR, layout={
        "scales": half(0), "codes": Plane(Bytes(2, 18, 4, 16))}),
    WeightType("IQ4_XS", 23, 256, 136, group=32, levels=NONLINEAR, layout={
        "scales": half(0), "group_scales": Plane(Bytes(4, 8, 4), Bytes(2, 4, 2), plus=-32),
        "codes": Plane(Bytes(8, 136, 4, 16))}),
    WeightType("MXFP4", 39, 32, 17, group=32, levels=FP4, scale_format=ScaleFormat.E8M0, layout={
        "scales": Plane(Bytes(0, 1)), "codes": Plane(Bytes(1, 17, 4, 16))}),
    WeightType("NVFP4", 40, 64, 36, group=16, levels=FP4, scale_format=ScaleFormat.E4M3, layout={
        "scales": Plane(Bytes(0, 4)), "codes": Plane(Bytes(4, 36, 4, 8))}),

    WeightType("IQ3_S", 21, 256, 110, group=32, levels=_signed(*range(1, 16, 2)),
               grid=Grid("IQ3_S", 4), layout={
        "scales": half(0), "codes": Plane(Bytes(2, 66), Bytes(66, 74, 1)),
        "signs": Plane(Bytes(74, 106)), "group_scales": Plane(Bytes(106, 110, 4))}),
    WeightType("IQ3_XXS", 18, 256, 98, group=32, levels=_signed(4, 12, 20, 28, 36, 44, 52, 62),
               grid=Grid("IQ3_XXS", 4), grid_factor=1 / 4, layout={
        "scales": half(0), "codes": Plane(Bytes(2, 66)), "signs": Plane(scattered(7, 66, 0, (8, 32), (4, 7))),
        "group_scales": Plane(scattered(4, 69, 4, (8, 32)))}),
    WeightType("IQ2_S", 22, 256, 82, group=16, levels=IQ2_LEVELS,
               grid=Grid("IQ2_S", 8), grid_factor=1 / 8, layout={
        "scales": half(0), "codes": Plane(Bytes(2, 34), Bytes(66, 74, 2)),
        "signs": Plane(Bytes(34, 66)), "group_scales": Plane(Bytes(74, 82, 4))}),
    WeightType("IQ2_XS", 17, 256, 74, group=16, levels=IQ2_LEVELS,
               grid=Grid("IQ2_XS", 8), grid_factor=1 / 8, layout={
        "scales": half(0), "codes": Plane(scattered(8, 2, 0, (32, 16)), scattered(1, 3, 0, (32, 16))),
        "signs": Plane(scattered(7, 3, 1, (32, 16))), "group_scales": Plane(Bytes(66, 74, 4))}),
    WeightType("IQ2_XXS", 16, 256, 66, group=32, levels=IQ2_LEVELS,
               grid=Grid("IQ2_XXS", 8), grid_factor=1 / 8, layout={
        "scales": half(0), "codes": Plane(scattered(8, 2, 0, (8, 64), (4, 8))),
        "signs": Plane(scattered(7, 6, 0, (8, 64), (4, 7))),
        "group_scales": Plane(scattered(4, 9, 4, (8, 64)))}),
    WeightType("IQ1_M", 29, 256, 56, group=16, levels=IQ1_LEVELS,
               grid=Grid("IQ1_S", 8, has_signs=False), grid_factor=1 / 8, layout={
        "codes": Plane(Bytes(0, 32), Bytes(32, 48, 4)),
        "group_scales": Plane(scattered(3, 48, 0, (4, 16), (4, 3))),
        "scales": Plane(*(scattered(4, byte, 4) for byte in (49, 51, 53, 55)))}),
    WeightType("IQ1_S", 19, 256, 50, group=32, levels=IQ1_LEVELS,
               grid=Grid("IQ1_S", 8, has_signs=False), grid_factor=1 / 8, layout={
        "scales": half(0), "group_scales": Plane(scattered(3, 35, 4, (8, 16))),
        "codes": Plane(Bytes(2, 34), scattered(3, 34, 0, (8, 16), (4, 3)),
                       scattered(1, 35, 7, (8, 16), (4, 0)))}),

    WeightType("Q2_0", 42, 64, 18, group=64, zero=1, layout={
        "scales": half(0), "codes": Plane(Bytes(2, 18, 2))}),
    WeightType("PQ2_0", 142, 128, 34, group=128, zero=1, layout={
        "scales": half(0), "codes": Plane(Bytes(2, 34, 2))}),
    WeightType("TQ2_0", 35, 256, 66, group=256, zero=1, layout={
        "codes": Plane(Bytes(0, 64, 2, 32)), "scales": half(64)}),
    WeightType("PTQ1_0", 143, 128, 28, group=128, zero=1, layout={
        "codes": Plane(Trits((16, 8, 2))), "scales": half(26)}),
    WeightType("TQ1_0", 34, 256, 54, group=256, zero=1, layout={
        "codes": Plane(Trits((32, 16, 4))), "scales": half(52)}),
    WeightType("Q1_0", 41, 128, 18, group=128, zero=1, step=2, layout={
        "scales": half(0), "codes": Plane(Bytes(2, 18, 1))}),
)
# fmt: on

TYPES = {entry.name: entry for entry in ENTRIES}
TYPES_BY_ID = {entry.id: entry for entry in ENTRIES}


def type_name(type_id: int) -> str | None:
    """Return the name of any known GGUF type, for messages about those that hold no weights."""
    from gguf import GGMLQuantizationType

    names = {member.value: member.name for member in GGMLQuantizationType}
    return TYPES_BY_ID[type_id].name if type_id in TYPES_BY_ID else names.get(type_id)
