"""Mends Triton's cache: a kernel always gets the same key, and is rebuilt if its files were cut short."""

import json
import struct
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager
from triton.runtime.jit import DependenciesFinder

# From an ELF64 header: the offsets of the program and section tables, then each one's entry size and count.
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")


class CheckedCache(FileCacheManager):
    """Counts a cut file as absent, and with it the group that lists it."""

    def has_file(self, filename: str) -> bool:
        return super().has_file(filename) and _is_whole(Path(self.cache_dir, filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        if not (group := super().get_group(filename)):
            return None
        listed = json.loads(Path(self.cache_dir, f"__grp__{filename}").read_bytes())["child_paths"]
        return group if all(_is_whole(Path(path)) for path in listed.values()) else None


def check_cached_files() -> None:
    """Install `CheckedCache`, unless the user has chosen a cache of their own."""
    if knobs.cache.manager_class is None:
        knobs.cache.manager_class = CheckedCache


def stabilize_keys() -> None:
    """Have Triton hash a function before it takes over that function's global constants for a caller's key.

    In Triton 3.6 the key otherwise depends on which kernels came earlier, so other processes compile anew.
    Triton 3.9 does this itself.
    """
    if update := getattr(DependenciesFinder, "_update_hash", None):

        def callee_first(finder: Any, callee: Any) -> None:
            callee.cache_key  # noqa: B018 (This property hashes it.)
            update(finder, callee)

        DependenciesFinder._update_hash = callee_first


def _is_whole(path: Path) -> bool:
    """Check the files that Triton loads. The others are listings for people to read."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix in (".cubin", ".hsaco", ".so"):
            content = path.read_bytes()
            programs, sections, *sizes = _ELF_TABLES.unpack_from(content)
            end = max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
            return content.startswith(b"\x7fELF") and end <= len(content)
        return path.exists()
    except (OSError, ValueError, struct.error):
        return False
