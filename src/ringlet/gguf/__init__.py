"""The GGUF container: metadata, tensor records and their bytes. It knows no weight types. Private."""

from ringlet.gguf.metadata import Metadata
from ringlet.gguf.reader import GGUFFile, TensorRecord
from ringlet.gguf.writer import PendingTensor, write_gguf

__all__ = ["GGUFFile", "Metadata", "PendingTensor", "TensorRecord", "write_gguf"]
