"""Converts `transformers` checkpoints to GGUF files that llama.cpp also loads. Private."""

from typing import TYPE_CHECKING

from ringlet.convert.file_types import FILE_TYPES
from ringlet.convert.files import projector_path
from ringlet.lazy import lazy_exports

__all__ = ["FILE_TYPES", "convert", "projector_path"]

if TYPE_CHECKING:
    from ringlet.convert.pipeline import convert
else:  # Converting takes PyTorch, which finding a model that is already converted need not wait for.
    __getattr__ = lazy_exports(__name__, {"convert": "pipeline"})
