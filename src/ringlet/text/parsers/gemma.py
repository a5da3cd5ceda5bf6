"""Gemma 4's tool calls, whose arguments are like JSON, but with bare keys and with a token for the quote."""

import json
import re
from typing import Any

from ringlet.text.grammar.json_rules import Spelling, definitions
from ringlet.text.grammar.lark import NOTHING, json_value, literal
from ringlet.text.grammar.raw_strings import ANY, string_terminals
from ringlet.text.grammar.schema_graph import Leaf, SchemaGraph
from ringlet.text.grammar.schemas import Tools
from ringlet.text.parsers.base import ReplyParser
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Emit, Parsing, Scanner, discard

_QUOTE, _CALL, _END = '<|"|>', "call:", "<tool_call|>"
_CLOSERS = {"{": "}", "[": "]"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "None": "null"}  # The template writes None.


class GemmaSpelling(Spelling):
    open, close, open_list, close_list, comma, colon = '"{"', '"}"', '"["', '"]"', '","', ""
    any_key = r"/[^:,{}\[\]<\s][^:,{}\[\]<]*:/"

    def key(self, name: str) -> str:
        return f"{name}:"

    def constant(self, value: Any) -> str:
        match value:
            case str():
                return _QUOTE + value + _QUOTE
            case list():
                return f"[{','.join(map(self.constant, value))}]"
            case dict():
                return f"{{{','.join(self.key(key) + self.constant(value[key]) for key in sorted(value))}}}"
        return json.dumps(value)

    def leaf(self, rule: str, leaf: Leaf, graph: SchemaGraph) -> list[str]:
        quote = literal(_QUOTE)
        text = f"gemma_text[lazy]: {quote} {ANY} {quote}"
        if leaf.kinds == ["string"] and (terminals := string_terminals(leaf, graph.dropped)):
            ended_early = f'({quote} (~{NOTHING}) {quote} (~""))'
            whole = f"({quote} ({' & '.join(terminals)}) {quote}) & ~{ended_early}"
            return [f"{rule}: {rule.upper()}", f"{rule.upper()}: {whole}"]
        if leaf.kinds == ["string"]:
            return [f"{rule}: gemma_text", text]
        if not {"string", "object", "array"} & {*leaf.kinds}:
            return [f"{rule}: {json_value(leaf.schema)}" + ' | "None"' * ("null" in leaf.kinds)]
        graph.dropped.append("an object's patternProperties and counts, or an array's prefixItems")
        loose = SchemaGraph({"type": leaf.kinds}, [])
        return [f"{rule}: {loose.rule(loose.root)}", *definitions(loose, [loose.root], self).split("\n")]


class GemmaParser(ReplyParser):
    """<|tool_call>call:f{city:<|"|>Oslo<|"|>,n:2}<tool_call|>"""

    signature = re.compile(rf"<\|tool_call>{_CALL}")
    think_start, think_end, gap = "<|channel>thought", "<channel|>", ""
    call_start, call_end, other_markers = "<|tool_call>", _END, (_QUOTE,)

    @property
    def next_call(self) -> str:
        return literal(self.call_start)

    def call_rules(self, rule: str, name: str, arguments: SchemaGraph) -> str:
        graph = SchemaGraph(arguments.schema, arguments.dropped, flat_root=True)
        call = f"{rule}: {literal(_CALL + name)} {graph.rule(graph.root)} {literal(_END)}"
        return "\n".join(
            dict.fromkeys([call, *definitions(graph, [graph.root], GemmaSpelling()).split("\n")])
        )

    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        head, tag = yield from scanner.collect(["{", _END])
        if tag == "{" and (name := head.strip().removeprefix(_CALL)) in tools:
            out.call(name)
            yield from _object_as_json(scanner, out.arguments)
            yield from scanner.until([_END], discard)
        elif tag:
            out.write(self.call_start + head + tag)


def _object_as_json(scanner: Scanner, emit: Emit) -> Parsing[None]:
    """Respell an object whose brace has been read. Strings are streamed, as one may be a whole file."""
    emit("{")
    closers, comma = ["}"], ""
    while closers:
        key, text, tag = yield from _next_item(scanner, keyed=closers[-1] == "}")
        if not tag:
            return
        head = comma + (f"{literal(key)}: " if closers[-1] == "}" else "")
        if tag in _CLOSERS:
            emit(head + tag)
            closers.append(_CLOSERS[tag])
            comma = ""
            continue
        if tag == _QUOTE:
            emit(head + '"')
            if not (yield from scanner.until([_QUOTE], lambda piece: emit(literal(piece)[1:-1]))):
                return
            emit('"')
        elif text or key:
            emit(head + (text if _NUMBER.fullmatch(text) else _WORDS.get(text) or literal(text)))
        comma = ", " if tag == _QUOTE or text or key else comma
        if tag == _END:  # The model has left something open.
            emit("".join(reversed(closers)))
            scanner.text, closers = tag + scanner.text, []
        elif tag in "}]":
            emit(closers.pop())
            comma = ", "


def _next_item(scanner: Scanner, *, keyed: bool) -> Parsing[tuple[str, str, str]]:
    """Read up to the next sign. Return any key, any bare value, and the sign. A key may hold colons."""
    key = ""
    if keyed and (yield from scanner.skips(_QUOTE)):
        key, _ = yield from scanner.collect([_QUOTE])
    text, tag = yield from scanner.collect([_QUOTE, _END, *",{}[]"])
    if keyed:
        bare, _, value = text.rpartition(":")
        if value.strip() and not (_NUMBER.fullmatch(value.strip()) or value.strip() in _WORDS):
            bare, _, value = text.partition(":")  # The model has left out a string's quotes.
        text = value
        key = key or bare.strip()
    return key, text.strip(), tag
