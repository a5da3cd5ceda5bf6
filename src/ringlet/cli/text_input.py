"""Text from a file or a pipe, the same however it was saved."""

import io
from pathlib import Path

from ringlet.errors import InputError


def read_text(path: Path) -> str:
    return clean_text(path.read_bytes(), str(path))


def clean_text(data: bytes, source: str) -> str:
    """With no byte order mark, LF for every line end, and no final one, which llama.cpp drops too."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read().removesuffix("\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source} is not UTF-8 (line {line}). Save or convert it as UTF-8.") from None
