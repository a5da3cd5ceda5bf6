"""Pieces of llguidance's Lark."""

import json

from ringlet.text.wishes import Schema

# One line, as templates write it. Free spacing would let a weak model write spaces for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_value(schema: Schema, *, lenient: bool = False) -> str:
    """`lenient` passes over keywords that cannot be enforced."""
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT | {"lenient": lenient}})


def json_arguments(parameters: Schema | None) -> str:
    """A tool that lists its parameters takes no others, unless it says so."""
    own = parameters or {}
    closed = "properties" in own and not own.keys() & {"anyOf", "oneOf", "allOf", "$ref", "patternProperties"}
    return json_value({"additionalProperties": not closed, **own, "type": "object"}, lenient=True)
