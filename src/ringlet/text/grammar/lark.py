"""Helpers that write llguidance's dialect of the Lark grammar language."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ringlet.text.grammar.schemas import Schema

# JSON stays on one line, as in templates. Flexible whitespace lets a weak model write spaces for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
NOTHING = "/[a&&b]/"  # matches no text
MAX_TRACKED = 64  # items that `any_order` tracks: the width of a parametric rule's parameter


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_value(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def all_but(pattern: str, texts: Iterable[str]) -> str:
    """Return a terminal's body that matches `pattern`, except for `texts`."""
    excluded = " | ".join(map(literal, texts))
    return f"{pattern} & ~({excluded})" if excluded else pattern


class Item(NamedTuple):
    head: str
    # A value whose lexeme may include what follows has three rules: alone, with `between`, with `end`.
    open_value: tuple[str, str, str] | None = None


def any_order(
    rule: str,
    once: Sequence[Item],
    repeatable: Sequence[Item],
    *,
    needed: int,
    between: str,
    end: str,
    first: str = "",
) -> str:
    """Define `rule` as `first` and items in any order, then `end`. The first `needed` of `once` are required.

    A bitmask parameter records the items seen. Items beyond its 64 bits may be omitted or repeated.
    """
    once, repeatable = once[:MAX_TRACKED], [*once[MAX_TRACKED:], *repeatable]
    if not (once or repeatable):
        return f"{rule}: {end}"
    if_more = f" %if bit_count_lt(_, {len(once)})" * (not repeatable)
    if_done = f" %if is_ones([0:{min(needed, MAX_TRACKED)}])" * bool(needed)
    lines = [
        f"{rule}: {first} {rule}_item::0x0" + f" | {end}" * (not needed),
        f"{rule}_next::_: {between} {rule}_item::_{if_more} | {end}{if_done}",
    ]
    after: dict[tuple[str, str, str] | None, str] = {None: f"{rule}_next"}
    for value in dict.fromkeys(item.open_value for item in [*once, *repeatable] if item.open_value):
        after[value], (alone, more, done) = f"{rule}_value{len(after)}", value
        lines.append(
            f"{after[value]}::_: {alone} {rule}_next::_ | {more} {rule}_item::_{if_more} | {done}{if_done}"
        )
    items = [
        f"{head} {after[value]}::set_bit({i}) %if bit_clear({i})" for i, (head, value) in enumerate(once)
    ]
    items += [f"{head} {after[value]}::_" for head, value in repeatable]
    return "\n".join([*lines, f"{rule}_item::_: {' | '.join(items)}"])
