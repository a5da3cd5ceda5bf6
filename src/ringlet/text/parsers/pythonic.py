"""LFM2's tool calls, which are a Python list: [f(city='Oslo', n=2), g()]. Values may be JSON too."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ringlet.text.grammar.json_rules import definitions, tracked
from ringlet.text.grammar.lark import Item, all_but, any_order, literal
from ringlet.text.grammar.schema_graph import Constants, Leaf, Object, SchemaGraph
from ringlet.text.grammar.schemas import TYPE_NAMES, Tools
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.call_lists import CallListParser
from ringlet.text.parsers.scanner import Parsing, Scanner

_CALL, _KEY = re.compile(r"\s*[\[,]\s*([^\s(]+)\("), re.compile(r"[\s,]*+([^=,()]+)=")
# The templates do not escape quotes, so one ends a string only where a value can end.
_PIECE = re.compile(r"""(["'])(?:\\.|[^\\])*?(?:\1(?=\s*[,:)\]}])|\\?\Z)|\w+|.""", re.DOTALL)
_ESCAPE = re.compile(r'\\u[0-9a-fA-F]{4}|\\["\\bfnrt/]|(\\\'|[\\"\x00-\x1f])')  # the group is not JSON
_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}
_SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\nrt])*'/"""


class PythonicParser(CallListParser):
    signature = re.compile(r"<\|tool_call_start\|>|List of tools: (<\|tool_list_start\|>)?\[")
    call_start, call_end = "<|tool_call_start|>", "<|tool_call_end|>"
    list_start, separator, list_end, name_end = "[", ", ", "]", "("
    gap = padding = ""

    def rest_rules(self, rule: str, arguments: SchemaGraph) -> str:
        graph = SchemaGraph(arguments.schema, arguments.dropped, flat_root=True)
        lines, nodes, rules = list[str](), list[str](), list[str]()
        for form in map(graph.forms.__getitem__, graph.alternatives(graph.root)):
            assert isinstance(form, Object)
            rules.append(own := f"{rule}{len(rules)}")
            members = {f"{key}=": node for key, node in form.members.items()}
            once = [_item(literal(head), node, graph) for head, node in members.items() if graph.admits(node)]
            nodes += filter(graph.admits, [*members.values(), form.others])
            repeatable = []
            if graph.admits(form.others):
                lines.append(f"{own.upper()}_KEY: {all_but('/[A-Za-z_][A-Za-z0-9_.-]*=/', members)}")
                repeatable.append(_item(f"{own.upper()}_KEY", form.others, graph))
            needed = tracked(graph, form.required)
            lines.append(any_order(own, once, repeatable, needed=needed, between='", "', end='")"'))
        return "\n".join([f"{rule}: {' | '.join(rules)}", *lines, definitions(graph, nodes)])

    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        """Parse the list once it has ended, since only what follows a quote shows whether a string ends."""
        text, tag = yield from scanner.collect([self.call_end])
        at = 0
        while (call := _CALL.match(text, at)) and call[1] in tools:
            out.call(call[1])
            out.arguments("{")
            at, comma = call.end(), ""
            while key := _KEY.match(text, at):
                pieces = list(_value_pieces(text, key.end()))
                out.arguments(f"{comma}{literal(key[1].strip())}: {_as_json(pieces)}")
                at, comma = key.end() + sum(map(len, pieces)), ", "
            if (end := text.find(")", at)) < 0:
                return
            out.arguments("}")
            at = end + 1
        if tag and text[at:].strip(", ]\n"):
            out.write(self.call_start * (not at) + text[at:] + tag)

    def write_rest(self, arguments: Mapping[str, Any]) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")"


def _item(head: str, node: str, graph: SchemaGraph) -> Item:
    """Return the item for one argument: its value in JSON or, if it is a plain one, as Python spells it."""
    options = [graph.rule(node)]
    for form in map(graph.forms.__getitem__, graph.alternatives(node)):
        values: list[Any] = []
        match form:
            case Leaf(["string"], []):
                options.append(_SINGLE_QUOTED)
            case Leaf(kinds):
                values = [value for value in (True, False, None) if TYPE_NAMES[type(value)] in kinds]
            case Constants(constants):
                values = [value for value in constants if isinstance(value, str | bool | None)]
        options += [literal(repr(value)) for value in values if "\\" not in repr(value)]
    return Item(f"{head} ({' | '.join(options)})")


def _value_pieces(text: str, start: int) -> Iterator[str]:
    """Yield the strings, words and signs of the value that begins at `start`."""
    depth = 0
    for piece in (found[0] for found in _PIECE.finditer(text, start)):
        if not depth and piece in (",", ")"):
            return
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        yield piece


def _as_json(pieces: list[str]) -> str:
    """Respell a value as JSON. One that is neither a literal nor JSON becomes a string."""

    def escaped(found: re.Match[str]) -> str:
        return literal(found[1][-1])[1:-1] if found[1] else found[0]

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    quoted = (f'"{_ESCAPE.sub(escaped, x[1:-1])}"' if x[0] in "'\"" else _AS_JSON.get(x, x) for x in pieces)
    with suppress(ValueError, RecursionError):
        json.loads(text := "".join(quoted).strip(), parse_constant=refuse)
        return text
    return literal("".join(pieces).strip())
