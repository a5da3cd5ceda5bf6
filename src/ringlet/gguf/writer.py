"""Writes a GGUF file atomically, streaming one chunk of a tensor at a time."""

import os
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringlet.gguf.atomic import atomic_write
from ringlet.gguf.layout import ARRAY, DEFAULT_ALIGNMENT, MAGIC, SCALARS, STRING, padded

VERSION = 3

_SCALAR_IDS = {dtype: value_type for value_type, dtype in SCALARS.items()}


@dataclass(frozen=True)
class PendingTensor:
    """A tensor to write. `chunks` is consumed only when the writer reaches it, so pass a generator."""

    name: str
    shape: tuple[int, ...]  # torch order
    type_id: int
    nbytes: int
    chunks: Iterable[NDArray[Any]]


def write_gguf(
    path: str | os.PathLike[str], metadata: Mapping[str, Any], tensors: Sequence[PendingTensor]
) -> None:
    """Write a GGUF file. Metadata ints become u32, floats f32, lists string arrays; NumPy types are kept."""
    alignment = int(metadata.get("general.alignment", DEFAULT_ALIGNMENT))
    with atomic_write(Path(path)) as file:
        file.write(MAGIC + struct.pack("<IQQ", VERSION, len(tensors), len(metadata)))
        for key, value in metadata.items():
            file.write(_string(key) + _typed_value(value))
        offset = 0
        for tensor in tensors:
            file.write(_record(tensor, offset))
            offset += padded(tensor.nbytes, alignment)
        file.write(bytes(-file.tell() % alignment))

        for tensor in tensors:
            written = sum(file.write(np.ascontiguousarray(chunk).data) for chunk in tensor.chunks)
            if written != tensor.nbytes:
                raise ValueError(f"{tensor.name} declared {tensor.nbytes} bytes and gave {written}")
            file.write(bytes(-written % alignment))


def _record(tensor: PendingTensor, offset: int) -> bytes:
    rank = len(tensor.shape)
    fields = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), tensor.type_id, offset)
    return _string(tensor.name) + fields


def _typed_value(value: object) -> bytes:
    match value:
        case str():
            return struct.pack("<I", STRING) + _string(value)
        case list():
            return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
        case np.ndarray():
            return struct.pack("<IIQ", ARRAY, _SCALAR_IDS[value.dtype], value.size) + value.tobytes()
        case np.generic():
            return struct.pack("<I", _SCALAR_IDS[value.dtype]) + value.tobytes()
        case bool():
            return _typed_value(np.bool(value))
        case int():
            return _typed_value(np.uint32(value))
        case float():
            return _typed_value(np.float32(value))
    raise TypeError(f"GGUF has no type for {value!r}")


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded
