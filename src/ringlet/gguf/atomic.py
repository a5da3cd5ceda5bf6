"""Writes a file under a temporary name, and removes those that killed writers left behind.

A writer locks its temporary file, and the system frees the lock when the process ends in any way. Windows
needs no lock, since it refuses to delete a file that is open.
"""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ringlet.errors import InputError

if sys.platform != "win32":
    import fcntl

_ENDING = f".{'[0-9a-f]' * 8}.partial"


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success, and is removed on an error or interrupt."""
    if path.is_dir():
        raise InputError(f"{path} is a directory; name the file to write.")
    try:
        _remove_abandoned(path.parent)
        with ExitStack() as cleanup:
            partial, file = _create(path, cleanup)
            with file:
                yield file
            partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error.strerror}); choose another place for it.") from error


def _create(path: Path, cleanup: ExitStack) -> tuple[Path, BinaryIO]:
    while True:
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
        cleanup.callback(partial.unlink, missing_ok=True)
        file = cleanup.enter_context(partial.open("xb"))
        if sys.platform != "win32":
            cleanup.callback(os.close, os.dup(file.fileno()))  # This copy holds the lock through the rename.
            with suppress(OSError):  # Where the file system has no locks, nothing is removed either.
                fcntl.flock(file, fcntl.LOCK_EX)
        if partial.exists():  # Another writer may have removed it before it was locked.
            return partial, file


def _remove_abandoned(folder: Path) -> None:
    for partial in folder.glob(f"*.[gG][gG][uU][fF]{_ENDING}"):
        with suppress(OSError), ExitStack() as held:
            if sys.platform != "win32":
                fcntl.flock(held.enter_context(partial.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()
