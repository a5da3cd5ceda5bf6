"""Parses `--lora FILE[:SCALE]`."""

from pathlib import Path
from typing import Annotated

from typer import Option

Adapters = Annotated[
    list[str] | None,
    Option(
        "--lora",
        metavar="FILE[:SCALE]",
        help="Apply a LoRA adapter: a GGUF file or a PEFT folder. May be repeated.",
    ),
]


def adapter_scales(words: list[str] | None) -> dict[str, float]:
    """Map each adapter's path to its scale. The scales of a repeated path add up."""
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
    """Split FILE[:SCALE]. The path itself may contain a colon."""
    path, _, scale = word.rpartition(":")
    return (path, float(scale)) if path and is_number(scale) and not Path(word).exists() else (word, 1.0)
