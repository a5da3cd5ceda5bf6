"""A folder of cache entries within a size limit. Several processes may share it, with no lock.

An entry is the file `KIND/LENGTH-DIGEST`. It holds `RLKV`, the format's version and a CRC-32, the last two as
little-endian uint32, and then the bytes of each plane. The CRC covers the entry's name and those bytes.
"""

import os
import re
import struct
import sys
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from ringlet.engine.kv_cache.prefix_cache import CopyKind
from ringlet.errors import InputError

VERSION = 1
FOLDER = "ringlet-prefixes"
SCAN_SHARE = 16  # Each scan of the folder makes room for this fraction of the limit.

_MAGIC, _HEADER = b"RLKV", struct.Struct("<4sII")
_NAME = re.compile(r"([0-9]+)-[0-9a-f]{32}(\.\w+)?")  # Only a file that is being written has a suffix.


class Entry(NamedTuple):
    """One page of every layer, or the recurrent state of every layer."""

    kind: CopyKind
    length: int  # the tokens of the prompt on which it depends
    digest: str  # of the model and of those tokens

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.length}-{self.digest}"


class DiskStore:
    """Any thread may read. Only one may call `touch` and `write`."""

    def __init__(self, parent: str, limit: int) -> None:
        self.folder, self._limit, self._room = Path(parent).expanduser().absolute() / FOLDER, limit, 0
        try:
            self._make_folders()
        except OSError as error:
            raise InputError(
                f"Cannot keep a cache in {parent} ({error.strerror}); choose another --cache-dir."
            ) from None

    def has(self, entry: Entry) -> bool:
        return os.access(self.folder / entry.name, os.F_OK)

    def state_lengths(self) -> set[int]:
        """Return the lengths at which any model's recurrent state is stored."""
        with suppress(OSError):
            names = (path.name for path in (self.folder / "state").iterdir())
            return {int(found[1]) for found in map(_NAME.fullmatch, names) if found}
        return set()

    def read(self, entry: Entry, data: np.ndarray) -> bool:
        """Fill `data` with an entry's bytes. One that is damaged gives False, and is deleted."""
        path = self.folder / entry.name
        with suppress(OSError), path.open("rb") as file:
            header, count = file.read(_HEADER.size), file.readinto(data.data)
            if count == data.nbytes and not file.read(1) and header == _header(entry, [data]):
                return True
        with suppress(OSError):
            path.unlink()
        return False

    def touch(self, entries: Iterable[Entry], stamp: int) -> list[Entry]:
        """Record that these entries were used at `stamp`, in nanoseconds. Return those that are missing."""
        missing = []
        for entry in entries:
            try:
                os.utime(self.folder / entry.name, ns=(stamp, stamp))
            except OSError:
                missing.append(entry)
        return missing

    def write(self, entry: Entry, planes: Sequence[np.ndarray], stamp: int) -> bool:
        """Store an entry, evicting those last used before `stamp`. Return False if that leaves no room."""
        nbytes = _HEADER.size + sum(plane.nbytes for plane in planes)
        path = self.folder / entry.name
        if self._room < nbytes or not path.parent.is_dir():  # The user may delete the cache at any time.
            self._make_folders()
            self._room = self._evict(max(nbytes, self._limit // SCAN_SHARE), stamp)
        if self._room < nbytes:
            return False
        room, self._room = self._room - nbytes, 0
        handle, partial = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)  # Its mode is 0600.
        try:
            with os.fdopen(handle, "wb") as file:
                file.writelines([_header(entry, planes), *(plane.data for plane in planes)])
            os.utime(partial, ns=(stamp, stamp))
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)
        self._room = room  # After a failure it stays 0, so that the next write scans again.
        return True

    def _make_folders(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if sys.platform != "win32" and self.folder.lstat().st_uid != os.geteuid():
            raise PermissionError(0, f"{FOLDER} in it belongs to another user")
        self.folder.chmod(0o700)
        for kind in get_args(CopyKind):
            (self.folder / kind).mkdir(0o700, exist_ok=True)

    def _evict(self, wanted: int, stamp: int) -> int:
        """Make room for up to `wanted` bytes, and return how many. A prompt is evicted from its end."""
        files = []
        for kind in get_args(CopyKind):
            for file in list(os.scandir(self.folder / kind)):
                with suppress(FileNotFoundError):
                    if found := _NAME.fullmatch(file.name):
                        files.append(
                            (file.stat().st_mtime_ns, -int(found[1]), file.stat().st_size, file.path)
                        )
        room = self._limit - sum(size for _, _, size, _ in files)
        for used, _, size, path in sorted(files):
            if room >= wanted or (used >= stamp and room >= 0):
                break
            Path(path).unlink(missing_ok=True)
            room += size
        return min(room, wanted)


def _header(entry: Entry, planes: Sequence[np.ndarray]) -> bytes:
    checksum = zlib.crc32(entry.name.encode())
    for plane in planes:
        checksum = zlib.crc32(plane.data, checksum)
    return _HEADER.pack(_MAGIC, VERSION, checksum)
