"""Decodes text from a file or a pipe, normalizing its byte order mark and line endings."""

import io
from pathlib import Path

from ringlet.errors import InputError


def read_text(path: Path) -> str:
    return clean_text(path.read_bytes(), str(path))


def clean_text(data: bytes, source: str) -> str:
    """Decode UTF-8, dropping a BOM and (as llama.cpp does) the final newline. Line endings become LF."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read().removesuffix("\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source} is not UTF-8 (line {line}). Save or convert it as UTF-8.") from None
