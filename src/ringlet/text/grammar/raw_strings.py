"""Writes a string schema as a Lark terminal for the bare text, with no quotes or escapes, as in XML calls."""

import re

from llguidance import regex_to_lark

from ringlet.text.grammar.enforceable import compile_error
from ringlet.text.grammar.schema_graph import Leaf

ANY = "/(?s:.*)/"
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31|02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
}
_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\((?:\?:)?|.", re.DOTALL)


def string_terminals(leaf: Leaf, dropped: list[str]) -> list[str]:
    """Return terminals that the text must all match."""
    terminals = []
    for part in leaf.parts:
        if part.keys() & {"minLength", "maxLength"}:
            terminals.append(f"/(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/")
        if part.get("format") in _FORMATS:
            terminals.append(f"/{regex_to_lark(_FORMATS[part['format']])}/")
        elif "format" in part:
            dropped.append(f"the format {part['format']!r} of a bare value")
        if "pattern" in part:
            terminal = f"/{regex_to_lark(_searching(_PIECE.findall(part['pattern'])), 'dw')}/"
            if compile_error(f"start: TEXT\nTEXT: {terminal}"):
                dropped.append(f"the pattern {part['pattern'][:80]!r} of a bare value")
            else:
                terminals.append(terminal)
    return terminals


def _searching(pieces: list[str], *, left: bool = True, right: bool = True) -> str:
    """Return a regex for whole texts in which the pattern is found. It frees the ends that have no anchor."""
    options: list[list[list[str]]] = [[]]  # each alternative's atoms; a group is one atom
    depth = 0
    for piece in pieces:
        if depth:
            options[-1][-1].append(piece)
        else:
            options.append([]) if piece == "|" else options[-1].append([piece])
        depth += piece.startswith("(") - (piece == ")")
    return "|".join(_freed(atoms, left, right) for atoms in options)


def _freed(atoms: list[list[str]], left: bool, right: bool) -> str:
    if atoms[:1] == [["^"]]:
        return _freed(atoms[1:], False, right)
    if atoms[-1:] == [["$"]]:
        return _freed(atoms[:-1], left, False)
    texts = ["".join(atom) for atom in atoms]
    for at, atom in enumerate(atoms):
        first, last = at == 0, at == len(atoms) - 1
        if (first and "^" in atom[1:]) or (last and "$" in atom[1:]):  # a group with anchors inside
            texts[at] = f"({_searching(atom[1:-1], left=left and first, right=right and last)})"
            left, right = left and not first, right and not last
    return "(?s:.*)" * left + f"({''.join(texts)})" + "(?s:.*)" * right
