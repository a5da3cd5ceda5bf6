"""Reads and writes the GGUF container. It does not decode weight types. Private."""

from ringlet.gguf.metadata import Metadata
from ringlet.gguf.parts import open_first_part, open_parts, part_names
from ringlet.gguf.reader import GGUFFile, TensorRecord, is_in_file
from ringlet.gguf.writer import PendingTensor, write_gguf

__all__ = [
    "GGUFFile",
    "Metadata",
    "PendingTensor",
    "TensorRecord",
    "is_in_file",
    "open_first_part",
    "open_parts",
    "part_names",
    "write_gguf",
]
