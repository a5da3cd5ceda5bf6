"""The table of weight types: file bytes to plain planes and back, on any device. Private."""

from ringlet.quant.packed import Packed
from ringlet.quant.planes import Planes
from ringlet.quant.quantizers import QUANTIZERS, quantize
from ringlet.quant.table import TYPES, WeightType, type_name

__all__ = ["QUANTIZERS", "TYPES", "Packed", "Planes", "WeightType", "quantize", "type_name"]
