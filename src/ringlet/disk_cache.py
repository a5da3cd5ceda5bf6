"""A folder of results that are slow to make, such as compiled kernels. Private.

An entry's name is a digest of all that it depends on, so it never changes. It appears by a rename, which is
safe beside other processes, and it begins with a checksum, so a damaged one counts as absent.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

CHECKSUM_BYTES = 32


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:32]


def cache_folder() -> Path:
    # `Path.home` would raise for a user who has no home, as in some containers.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ringlet")  # noqa: PTH111


def read_entry(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if _checksum(path, content := stored[CHECKSUM_BYTES:]) == stored[:CHECKSUM_BYTES]:
            return content
    return None


def write_entry(path: Path, content: bytes) -> None:
    """Store an entry, or raise `OSError` and leave nothing behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(_checksum(path, content) + content)
        partial.replace(path)
    except PermissionError:  # Windows cannot replace an entry while another process reads it.
        if read_entry(path) is None:
            raise
    finally:
        partial.unlink(missing_ok=True)


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
