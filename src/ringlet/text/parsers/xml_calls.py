"""Parses the XML tool calls of Qwen3.5 and Qwen3-Coder. Only the tool's schema tells 7 from "7" there."""

import json
from contextlib import suppress
from typing import Any, NoReturn

from ringlet.text.grammar import schemas
from ringlet.text.grammar.json_rules import JsonRules
from ringlet.text.grammar.lark import all_but, any_order, literal
from ringlet.text.grammar.schemas import Schema, Tools
from ringlet.text.parsers.base import ReplyParser
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Parsing, Scanner, discard

_FUNCTION, _END_FUNCTION, _PARAMETER, _END = "<function=", "</function>", "<parameter=", "</parameter>"
_ANY_OPENING = rf"/{_PARAMETER}[^<>\n]+>\n/"
_PY_LITERALS = {str(value): value for value in (True, False, None)}  # as the template writes them


class QwenXmlParser(ReplyParser):
    r"""<tool_call>\n<function=f>\n<parameter=key>\nvalue\n</parameter>\n</function>\n</tool_call>"""

    signature = (_FUNCTION, _PARAMETER)

    def call_rules(self, rule: str, name: str, parameters: Schema | None) -> str:
        root, json_rules = schemas.as_arguments(parameters), JsonRules(parameters or {})

        def value(schema: Any) -> str:
            if "string" not in (schemas.types(schema, root) or {"string"}):
                literals = [word for word, x in _PY_LITERALS.items() if schemas.allows(schema, root, x)]
                choices = [json_rules.name(schema), *map(literal, literals)]
            elif not (choices := [*map(literal, _words(schema))]):
                return f'{rule}_text "\\n"'
            return f'({" | ".join(choices)}) "\\n{_END}\\n"'

        members, others = schemas.members(root), schemas.other_values(root)
        openings = {key: f"{_PARAMETER}{key}>\n" for key in members}
        once = [f"{literal(openings[key])} {value(schema)}" for key, schema in members.items()]
        repeatable = [] if others is False else [f"{rule.upper()}_OTHER {value(others)}"]
        head, tail = literal(f"\n{_FUNCTION}{name}>\n"), literal(f"{_END_FUNCTION}\n{self.call_end}")
        needed = len(schemas.required(root))
        return "\n".join(
            [
                f"{rule}: {head} {rule}_rest",
                any_order(f"{rule}_rest", once, repeatable, needed=needed, between="", end=tail),
                f'{rule}_text[lazy]: /(?s:.*)/ "{_END}"',
                f"{rule.upper()}_OTHER: {all_but(_ANY_OPENING, openings.values())}",
                json_rules.definitions(),
            ]
        )

    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        if not (yield from scanner.skips(_FUNCTION)):
            out.write("" if scanner.ended else self.call_start)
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
            schema, comma = schemas.properties(root).get(key, schemas.other_values(root)), ", "
            yield from _parse_value(schemas.types(schema, root), scanner, out)
        if tag:
            out.arguments("}")
            yield from scanner.until([self.call_end], discard)


def _parse_value(types: set[str], scanner: Scanner, out: BlockWriter) -> Parsing[None]:
    """Parse a value, dropping one newline on each side. Strings are streamed, as one may be a whole file."""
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
    """Encode `text` as a JSON string, unless it parses as another type that the schema allows."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    spelling = json.dumps(_PY_LITERALS[word]) if (word := text.strip()) in _PY_LITERALS else word
    with suppress(ValueError, RecursionError):
        kind = schemas.TYPE_NAMES[type(json.loads(spelling, parse_constant=refuse))]
        allowed = kind in types or "string" not in types or (kind == "integer" and "number" in types)
        if allowed and kind != "string":
            return spelling
    return literal(text)


def _words(schema: Any) -> list[str]:
    match schema:
        case {"enum": list(values)} if all(isinstance(value, str) and value for value in values):
            return values
    return []
