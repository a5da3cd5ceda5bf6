"""A GGUF file as a model's weights: checked types and extents, and each matrix's rotation. Private."""

from ringlet.weights.adapter import Adapter
from ringlet.weights.file import WeightFile
from ringlet.weights.rotation import Rotation, hadamard

__all__ = ["Adapter", "Rotation", "WeightFile", "hadamard"]
