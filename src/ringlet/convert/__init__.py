"""Converts `transformers` checkpoints to GGUF files that llama.cpp also loads. Private."""

from typing import TYPE_CHECKING

from ringlet.convert.file_types import FILE_TYPES
from ringlet.convert.files import projector_path

__all__ = ["FILE_TYPES", "convert", "projector_path"]

if TYPE_CHECKING:
    from ringlet.convert.pipeline import convert
else:

    def __getattr__(name: str) -> object:
        """Converting takes PyTorch, which finding a model that is already converted need not wait for."""
        if name != "convert":
            raise AttributeError(f"module 'ringlet.convert' has no attribute {name!r}")
        from ringlet.convert.pipeline import convert

        return convert
