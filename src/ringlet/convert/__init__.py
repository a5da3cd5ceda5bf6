"""Converts `transformers` checkpoints to GGUF files that llama.cpp also loads. Private."""

from ringlet.convert.mixes import FILE_TYPES
from ringlet.convert.pipeline import convert

__all__ = ["FILE_TYPES", "convert"]
