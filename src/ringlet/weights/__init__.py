"""A GGUF file as a model's weights: checked types and extents, and each matrix's rotation. Private."""

from ringlet.weights.adapter import Adapter, AdapterScales, open_adapters
from ringlet.weights.file import WeightFile
from ringlet.weights.rotation import Rotation, hadamard

__all__ = ["Adapter", "AdapterScales", "Rotation", "WeightFile", "hadamard", "open_adapters"]
