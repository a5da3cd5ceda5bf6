"""A GGUF file as a model's weights: checked types and extents, and each matrix's rotation. Private."""

from ringlet.weights.adapter import Adapter, AdapterScales, BaseAdapter
from ringlet.weights.experts import ExpertWeights
from ringlet.weights.file import WeightFile
from ringlet.weights.matrix import Matrix
from ringlet.weights.rotation import Rotation, hadamard

__all__ = [
    "Adapter",
    "AdapterScales",
    "BaseAdapter",
    "ExpertWeights",
    "Matrix",
    "Rotation",
    "WeightFile",
    "hadamard",
]
