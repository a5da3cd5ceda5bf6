"""Files that are written once for a whole test run, and shared by its xdist workers."""

import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

folder: Path | None = None  # `conftest.py` sets this. Outside pytest, nothing is shared.


def shared_copy(key: str, target: Path, write: Callable[[Path], object]) -> Path:
    """Copy to `target` the file that `key` names, calling `write(path)` to make it if no test has yet.

    The key must determine the contents. Each caller gets a copy of its own, which it may damage.
    """
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, target.name)
        kept = folder / re.sub(r"\W", "_", key) if folder else draft
        if not kept.exists():
            write(draft)
            draft.replace(kept)  # The rename is atomic, so another worker never sees half a file.
        target.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(kept, target)
