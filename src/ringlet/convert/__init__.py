"""Converts safetensors checkpoints to GGUF files that llama.cpp also loads. Private."""

from ringlet.convert.pipeline import FILE_TYPES, convert

__all__ = ["FILE_TYPES", "convert"]
