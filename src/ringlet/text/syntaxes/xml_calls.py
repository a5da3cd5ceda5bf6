"""Qwen3.5 and Qwen3-Coder: values are bare text, so only the tool's schema tells 7 from "7"."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from ringlet.text.blocks import Transcript
from ringlet.text.lark import json_value, literal
from ringlet.text.scanner import Reading, Scanner, discard
from ringlet.text.syntaxes.base import Syntax
from ringlet.text.wishes import Schema, Tools

_FUNCTION, _END_FUNCTION, _PARAMETER, _END = "<function=", "</function>", "<parameter=", "</parameter>"
_TYPE_NAMES = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object",
    type(None): "null",
}  # fmt: skip
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as the template itself writes them
_MOST_PARAMETERS = 64  # the bits of a parametric rule


class QwenXml(Syntax):
    r"""<tool_call>\n<function=f>\n<parameter=key>\nvalue\n</parameter>\n</function>\n</tool_call>"""

    signs = (_FUNCTION, _PARAMETER)

    def call_rules(self, rule: str, name: str, parameters: Schema | None) -> str:
        """Parameters come in any order, each at most once. The rule's bits say which have come."""
        head, tail = literal(f"\n{_FUNCTION}{name}>\n"), literal(f"{_END_FUNCTION}\n{self.closer}")
        text, end = f'{rule}_text[lazy]: /(?s:.*)/ "{_END}"', literal(f"\n{_END}")
        root = parameters or {}
        properties = root.get("properties")
        if not isinstance(properties, dict) or len(properties) > _MOST_PARAMETERS:
            return f'{rule}: {head} ("{_PARAMETER}" /[^<>\\n]+/ ">\\n" {rule}_text "\\n")* {tail}\n{text}'
        if not properties:
            return f"{rule}: {head} {tail}"
        listed = root.get("required")
        required = [key for key in properties if isinstance(listed, list) and key in listed]
        choices, rules = [tail + f" %if is_ones([0:{len(required)}])" * bool(required)], [text]
        for bit, key in enumerate(dict.fromkeys([*required, *properties])):
            schema, value = properties[key], f"{rule}_text"
            if "string" not in (_types(schema, root) or {"string"}):
                shared = {name: root[name] for name in ("$defs", "definitions") if name in root}
                rules.append(f"{rule}_json{bit}: {json_value(schema | shared, lenient=True)}")
                value = f"{rule}_json{bit} {end}"
            elif words := _words(schema):
                value = f"({' | '.join(map(literal, words))}) {end}"
            opening = literal(f"{_PARAMETER}{key}>\n")
            choices.append(f'{opening} {value} "\\n" {rule}_rest::set_bit({bit}) %if bit_clear({bit})')
        return "\n".join(
            [f"{rule}: {head} {rule}_rest::0x0", f"{rule}_rest::_: " + "\n| ".join(choices), *rules]
        )

    def read_call(self, tools: Tools, scanner: Scanner, out: Transcript) -> Reading[None]:
        if not (yield from scanner.skips(_FUNCTION)):
            out.write("" if scanner.ended else self.opener)
            return
        name, tag = yield from scanner.collect([">"])
        if not tag:
            return
        out.call(name)
        out.arguments("{")
        root, comma = tools.get(name, {}), ""
        while (tag := (yield from scanner.until([_PARAMETER, _END_FUNCTION], discard))) == _PARAMETER:
            key, _ = yield from scanner.collect([">"])
            out.arguments(f"{comma}{literal(key)}: ")
            properties, comma = root.get("properties"), ", "
            types = _types(properties.get(key) if isinstance(properties, dict) else None, root)
            yield from _read_value(types, scanner, out)
        if tag:
            out.arguments("}")
            yield from scanner.until([self.closer], discard)


def _read_value(types: set[str], scanner: Scanner, out: Transcript) -> Reading[None]:
    """One newline on each side is the frame's. A string is streamed, for it may be a whole file."""
    ends = [f"\n{_END}", _END]
    yield from scanner.skips("\n", after_spaces=False)
    if types == {"string"}:
        out.arguments('"')
        if (yield from scanner.until(ends, lambda text: out.arguments(literal(text)[1:-1]))):
            out.arguments('"')
    else:
        text, _ = yield from scanner.collect(ends)
        out.arguments(_as_json(text, types))


def _as_json(text: str, types: set[str]) -> str:
    """The text as a string, unless it spells another value that the schema allows."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    spelling = _PYTHONS.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        kind = _TYPE_NAMES[type(json.loads(spelling, parse_constant=refuse))]
        allowed = kind in types or "string" not in types or (kind == "integer" and "number" in types)
        if allowed and kind != "string":
            return spelling
    return literal(text)


def _types(schema: Any, root: Schema) -> set[str]:
    """Empty if the schema does not say."""
    return {kind for each in _alternatives(schema, root, set()) for kind in _own_types(each)}


def _alternatives(schema: Any, root: Schema, seen: set[int]) -> Iterator[Schema]:
    if isinstance(schema, dict) and id(schema) not in seen and len(seen) < 200:
        seen.add(id(schema))
        yield schema
        inner = [schema.get(word) for word in ("anyOf", "oneOf", "allOf")]
        for each in [_referent(schema, root), *(s for some in inner if isinstance(some, list) for s in some)]:
            yield from _alternatives(each, root, seen)


def _referent(schema: Schema, root: Any) -> Any:
    if not str(schema.get("$ref")).startswith("#/"):
        return None
    for key in schema["$ref"].split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _own_types(schema: Schema) -> list[str]:
    match schema:
        case {"type": str(kind)}:
            return [kind]
        case {"type": list(kinds)}:
            return list(map(str, kinds))
        case {"enum": list(values)}:
            return [_TYPE_NAMES[type(value)] for value in values]
        case {"const": value}:
            return [_TYPE_NAMES[type(value)]]
    return []


def _words(schema: Any) -> list[str]:
    match schema:
        case {"enum": list(values)} if all(isinstance(value, str) and value for value in values):
            return values
    return []
