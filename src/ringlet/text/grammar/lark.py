"""Helpers that write llguidance's dialect of the Lark grammar language."""

import json
from collections.abc import Iterable, Sequence

from ringlet.text.grammar.schemas import Schema

# JSON stays on one line, as in templates. Flexible whitespace lets a weak model write spaces for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_BITS = 64  # width of a parametric rule's parameter


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_value(schema: Schema, *, lenient: bool = False) -> str:
    """Return a `%json` expression for `schema`. `lenient` ignores keywords that cannot be enforced."""
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT | {"lenient": lenient}})


def all_but(pattern: str, texts: Iterable[str]) -> str:
    """Return a terminal's body that matches `pattern`, except for `texts`."""
    excluded = " | ".join(map(literal, texts))
    return f"{pattern} & ~({excluded})" if excluded else pattern


def any_order(
    rule: str, once: Sequence[str], repeatable: Sequence[str], *, needed: int, between: str, end: str
) -> str:
    """Define `rule` as items in any order, then `end`. The first `needed` items of `once` are required.

    A bitmask parameter records the items seen. Items beyond its 64 bits may be omitted or repeated.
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
