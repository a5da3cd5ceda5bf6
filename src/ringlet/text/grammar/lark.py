"""Pieces of llguidance's Lark."""

import json
from collections.abc import Iterable, Sequence

from ringlet.text.grammar.schemas import Schema

# One line, as templates write it. Free spacing would let a weak model write spaces for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_BITS = 64  # of a rule's parameter


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_value(schema: Schema, *, lenient: bool = False) -> str:
    """`lenient` passes over keywords that cannot be enforced."""
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT | {"lenient": lenient}})


def all_but(pattern: str, texts: Iterable[str]) -> str:
    """The body of a terminal."""
    excluded = " | ".join(map(literal, texts))
    return f"{pattern} & ~({excluded})" if excluded else pattern


def any_order(
    rule: str, once: Sequence[str], repeatable: Sequence[str], *, needed: int, between: str, end: str
) -> str:
    """Defines `rule` as items in any order, then `end`. The first `needed` of `once` must come.

    A parameter's bits say which have come. Items beyond its width may be left out or repeated.
    """
    once, repeatable, needed = once[:_BITS], [*once[_BITS:], *repeatable], min(needed, _BITS)
    if not (once or repeatable):
        return f"{rule}: {end}"
    items = [f"{item} {rule}_next::set_bit({bit}) %if bit_clear({bit})" for bit, item in enumerate(once)]
    items += [f"{item} {rule}_next::_" for item in repeatable]
    more = f"{between} {rule}_item::_" + f" %if bit_count_lt(_, {len(once)})" * (not repeatable)
    return "\n".join(
        [
            f"{rule}: {rule}_item::0x0" + f" | {end}" * (not needed),
            f"{rule}_item::_: " + " | ".join(items),
            f"{rule}_next::_: {more} | {end}" + f" %if is_ones([0:{needed}])" * bool(needed),
        ]
    )
