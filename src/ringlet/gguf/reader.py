"""Parses a GGUF file's header and memory-maps its tensor data."""

import mmap
import os
import struct
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringlet.errors import ModelError
from ringlet.gguf.layout import ARRAY, DEFAULT_ALIGNMENT, MAGIC, MAX_RANK, SCALARS, STRING, padded
from ringlet.gguf.metadata import Metadata

VERSIONS = (2, 3)

# Minimum encoded sizes. They let us check a count against the file's length before allocating anything.
_MIN_STRING_BYTES, _MIN_PAIR_BYTES, _MIN_RECORD_BYTES = 8, 13, 24
# In a large file a corrupt count can pass that check. These limits are a few times any real model's.
MAX_HEADER_BYTES, MAX_STRINGS, MAX_ENTRIES = 128 << 20, 2 << 20, 1 << 16


@dataclass(frozen=True)
class TensorRecord:
    name: str
    shape: tuple[int, ...]  # torch order: the last axis varies fastest
    type_id: int
    start: int  # the byte offset from the start of the file
    span: int  # bytes up to the next tensor or the end of the file, padding included


class GGUFFile:
    """One GGUF file. Its memory map lives as long as this object or any array that `data` returned."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._map = _map_file(self.path)
        self.size = len(self._map)

        header = _Header(self._map, self.path)
        tensor_count, pair_count = header.preamble()
        self.metadata = Metadata(header.pairs(pair_count))
        self.alignment = self.metadata.integer("general.alignment", DEFAULT_ALIGNMENT)
        self.tensors = header.records(tensor_count, self.alignment)

    def data(self, name: str) -> NDArray[np.uint8]:
        """Return a read-only view of the tensor's bytes, including any padding after them."""
        record = self.tensors[name]
        return np.frombuffer(self._map, np.uint8, record.span, record.start)

    def release(self) -> None:
        """Drop the mapped pages from this process's resident memory. They are re-read on the next access."""
        if sys.platform != "win32":
            self._map.madvise(mmap.MADV_DONTNEED)


class _FileMap(mmap.mmap):
    """A read-only map of a file."""


def is_in_file(array: np.ndarray) -> bool:
    """Tell whether an array is a view of a `GGUFFile`, and so loses nothing if its pages are dropped."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, memoryview) and isinstance(owner.obj, _FileMap)


def _map_file(path: Path) -> mmap.mmap:
    if path.is_dir():
        raise ModelError(f"{path} is a directory; name a .gguf file.")
    try:
        if path.stat().st_size == 0:
            raise ModelError(f"{path} is empty; download it again.")
        with path.open("rb") as file:
            return _FileMap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist; check the path.") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path} ({error.strerror}); check the path and its access.") from None


class _Header:
    """Parses the header with a cursor that never reads past the end of the file."""

    def __init__(self, buffer: mmap.mmap, path: Path) -> None:
        self.buffer = buffer
        self.path = path
        self.position = 0
        self.limit = min(len(buffer), MAX_HEADER_BYTES)
        self.strings_read = 0

    def preamble(self) -> tuple[int, int]:
        """Check the magic and the version, and return the counts of tensors and of key/value pairs."""
        if not MAGIC.startswith(self.buffer[:4]):
            raise self.foreign()
        _, version, tensor_count, pair_count = self.unpack("<4sIQQ")
        if version and not version & 0xFFFF:
            raise ModelError(f"{self.path} is a big-endian GGUF file; use a little-endian copy of the model.")
        if version not in VERSIONS:
            raise ModelError(
                f"{self.path} is GGUF version {version}, and Ringlet reads versions 2 and 3; "
                "convert the model again."
            )
        self.require(tensor_count * _MIN_RECORD_BYTES + pair_count * _MIN_PAIR_BYTES)
        if tensor_count + pair_count > MAX_ENTRIES:
            raise self.damaged(f"its header claims more than {MAX_ENTRIES:,} tensors and keys")
        return tensor_count, pair_count

    def pairs(self, count: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for _ in range(count):
            (key,) = self.strings(1)
            if not key or key in values:
                raise self.damaged(f"the key {key[:80]!r} is empty or repeated")
            (value_type,) = self.unpack("<I")
            if value_type == ARRAY:
                values[key] = self.elements(*self.unpack("<IQ"))
            else:
                (value,) = self.elements(value_type, 1)
                values[key] = value if isinstance(value, str) else value.item()
        return values

    def records(self, count: int, alignment: int) -> dict[str, TensorRecord]:
        if alignment <= 0 or alignment & (alignment - 1):
            raise self.damaged(f"its alignment, {alignment}, is not a power of two")
        entries = [self.record() for _ in range(count)]
        data_start = padded(self.position, alignment)
        starts = sorted(data_start + offset for *_, offset in entries)
        if starts and starts[-1] > len(self.buffer):
            raise self.truncated(starts[-1])
        ends = dict(pairwise([*starts, len(self.buffer)]))

        records: dict[str, TensorRecord] = {}
        for name, shape, type_id, offset in entries:
            if name in records:
                raise self.damaged(f"the tensor {name!r} is repeated")
            start = data_start + offset
            if offset % alignment or start not in ends:
                raise self.damaged(f"the tensor {name!r} is misplaced")
            records[name] = TensorRecord(name, shape, type_id, start, span=ends.pop(start) - start)
        return records

    def record(self) -> tuple[str, tuple[int, ...], int, int]:
        (name,) = self.strings(1)
        (rank,) = self.unpack("<I")
        if rank > MAX_RANK:
            raise self.damaged(f"the tensor {name[:80]!r} has {rank} dimensions")
        *extents, type_id, offset = self.unpack(f"<{rank}QIQ")
        return name, tuple(reversed(extents)) or (1,), type_id, offset

    def elements(self, value_type: int, count: int) -> list[str] | NDArray[Any]:
        if value_type == STRING:
            return self.strings(count)
        if value_type not in SCALARS:
            raise self.damaged(f"its metadata holds a value of type {value_type}")
        dtype = SCALARS[value_type]
        return np.frombuffer(self.buffer, dtype, count, self.advance(count * dtype.itemsize)).copy()

    def strings(self, count: int) -> list[str]:
        # A vocabulary and its merges are half a million strings, so this loop calls no method of ours.
        self.require(count * _MIN_STRING_BYTES)
        self.strings_read += count
        if self.strings_read > MAX_STRINGS:
            raise self.damaged(f"its header claims more than {MAX_STRINGS:,} strings")
        buffer, size, end = self.buffer, self.limit, self.position
        length_at = struct.Struct("<Q").unpack_from
        texts = []
        for _ in range(count):
            start = end + 8
            if start > size or (end := start + length_at(buffer, end)[0]) > size:
                raise self.overrun(max(start, end))
            texts.append(buffer[start:end].decode("utf-8", "replace"))
        self.position = end
        return texts

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self.buffer, self.advance(struct.calcsize(layout)))

    def advance(self, size: int) -> int:
        """Skip `size` bytes and return their offset."""
        self.require(size)
        self.position += size
        return self.position - size

    def require(self, size: int) -> None:
        if self.position + size > self.limit:
            raise self.overrun(self.position + size)

    def overrun(self, needed: int) -> ModelError:
        if needed > len(self.buffer):
            return self.truncated(needed)
        return self.damaged(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")

    def truncated(self, needed: int) -> ModelError:
        return ModelError(
            f"{self.path} is truncated: it has {len(self.buffer):,} bytes and needs at least {needed:,}; "
            "download it again."
        )

    def damaged(self, how: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {how}; download it again.")

    def foreign(self) -> ModelError:
        if self.buffer[:23] == b"version https://git-lfs":
            return ModelError(f"{self.path} is a Git LFS pointer, not the model; run `git lfs pull`.")
        if self.buffer[8:10] == b'{"':
            return ModelError(f"{self.path} is a safetensors file, not GGUF; name its checkpoint's folder.")
        return ModelError(f"{self.path} is not a GGUF file; name a .gguf model or a checkpoint's folder.")
