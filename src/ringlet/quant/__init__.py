"""The table of weight types, and their codec: a file's bytes to plain planes and back. Private."""

from ringlet.quant.arrays import DType
from ringlet.quant.packed import Packed
from ringlet.quant.planes import Planes
from ringlet.quant.table import TYPES, TYPES_BY_ID, type_name
from ringlet.quant.weight_type import Coding, ScaleFormat, WeightType

__all__ = [
    "TYPES",
    "TYPES_BY_ID",
    "Coding",
    "DType",
    "Packed",
    "Planes",
    "ScaleFormat",
    "WeightType",
    "type_name",
]
