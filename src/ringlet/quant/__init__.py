"""The table of weight types: file bytes to plain planes and back, on any device. Private."""

from ringlet.quant.packed import Packed
from ringlet.quant.planes import Planes
from ringlet.quant.quantizers import QUANTIZERS, quantize
from ringlet.quant.table import TYPES, TYPES_BY_ID, type_name
from ringlet.quant.weight_type import Coding, ScaleFormat, WeightType

__all__ = [
    "QUANTIZERS",
    "TYPES",
    "TYPES_BY_ID",
    "Coding",
    "Packed",
    "Planes",
    "ScaleFormat",
    "WeightType",
    "quantize",
    "type_name",
]
