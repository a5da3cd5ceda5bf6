"""`--lora FILE[:SCALE]`."""

from pathlib import Path
from typing import Annotated

from typer import Option

Adapters = Annotated[
    list[str] | None,
    Option("--lora", metavar="FILE[:SCALE]", help="A LoRA adapter in GGUF. May be repeated."),
]


def adapter_scales(words: list[str] | None) -> dict[str, float]:
    """By path. A file that is named twice counts twice."""
    scales: dict[str, float] = {}
    for word in words or ():
        for each in [word] if Path(_split(word)[0]).exists() else word.split(","):  # llama.cpp's lists
            path, scale = _split(each)
            scales[path] = scales.get(path, 0) + scale
    return scales


def is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _split(word: str) -> tuple[str, float]:
    """A path may have a colon of its own."""
    path, _, scale = word.rpartition(":")
    return (path, float(scale)) if path and is_number(scale) and not Path(word).exists() else (word, 1.0)
