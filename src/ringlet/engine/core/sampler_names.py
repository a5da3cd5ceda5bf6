"""The samplers' names, and llama.cpp's ways to write their order."""

import re
from collections.abc import Sequence

LETTERS = {
    "penalties": "e",
    "dry": "d",
    "top_n_sigma": "s",
    "top_k": "k",
    "typ_p": "y",
    "top_p": "p",
    "min_p": "m",
    "xtc": "x",
    "temperature": "t",
    "infill": "i",
}
DEFAULT_ORDER = tuple(name for name in LETTERS if name != "infill")

_BY_LETTER = {letter: name for name, letter in LETTERS.items()}
_SPELLINGS = {
    **{name.replace("_", ""): name for name in LETTERS},
    **dict.fromkeys(["typ", "typical", "typicalp"], "typ_p"),
    "nucleus": "top_p",
    "temp": "temperature",
}


def parse_samplers(order: str | Sequence[str]) -> list[str]:
    """Read a list of names, names joined by `;` or `,`, or letters. Unknown names stay as they are."""
    if isinstance(order, str):
        # llama.cpp's `a` is a sampler that Ringlet lacks.
        if _plain(order) not in _SPELLINGS and set(order) <= {*_BY_LETTER, "a"}:
            return [_BY_LETTER.get(letter, letter) for letter in order]
        order = re.findall(r"[^;,\s]+", order)
    return [_SPELLINGS.get(_plain(name), name) for name in order]


def known_samplers(order: str | Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the samplers that Ringlet has, and the others, of which llama-server only warns."""
    names = parse_samplers(order)
    return [name for name in names if name in LETTERS], [name for name in names if name not in LETTERS]


def _plain(name: object) -> str:
    return re.sub(r"[-_\s]", "", str(name).lower())
