"""Safetensors checkpoints into GGUF files, plain or rotated, that llama.cpp loads too. Private."""

from ringlet.convert.pipeline import FILE_TYPES, convert

__all__ = ["FILE_TYPES", "convert"]
