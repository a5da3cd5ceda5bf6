"""Mistral's three syntaxes for tool calls, and Granite 3's, which resembles the oldest of them."""

import re

from ringlet.text.grammar.json_rules import json_rules
from ringlet.text.grammar.lark import literal
from ringlet.text.grammar.schema_graph import SchemaGraph
from ringlet.text.grammar.schemas import Tools
from ringlet.text.parsers.base import ReplyParser
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.call_lists import NemotronParser
from ringlet.text.parsers.scanner import Parsing, Scanner

_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_LENGTH = 9
_ID = f"/[A-Za-z0-9]{{{_ID_LENGTH}}}/"


class MistralParser(ReplyParser):
    """[TOOL_CALLS]f[ARGS]{...}, with no end tag. Small 3.2 puts [CALL_ID] and an id before [ARGS]."""

    call_start, call_end, other_markers = _CALLS, "", (_CALL_ID, _ARGS)

    def __init__(self, *, with_ids: bool) -> None:
        self.id_length = _ID_LENGTH * with_ids
        self.signature = re.compile(rf"{re.escape(_CALLS)}\w+{re.escape(_CALL_ID if with_ids else _ARGS)}")

    @property
    def next_call(self) -> str:
        return literal(self.call_start)

    def call_rules(self, rule: str, name: str, arguments: SchemaGraph) -> str:
        call_id = f"({literal(_CALL_ID)} {_ID})?" * bool(self.id_length)
        head = f"{literal(name)} {call_id} {literal(_ARGS)}"
        return f"{rule}: {head} {rule}_body\n{json_rules(f'{rule}_body', arguments)}"

    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        head, tag = yield from scanner.collect([_ARGS])
        if tag and (name := head.partition(_CALL_ID)[0].strip()) in tools:
            out.call(name)
            yield from scanner.json_object(out.arguments)
        elif tag:
            out.write(self.call_start + head + tag)


class NemoParser(NemotronParser):
    """[TOOL_CALLS][{"name": "f", "arguments": {...}, "id": "abcdefghi"}, ...], as in Mistral Nemo."""

    signature = re.compile(rf"{re.escape(_CALLS)} ?\[")
    call_start, call_end, list_end, id_length = _CALLS, "]", "", _ID_LENGTH

    def rest_rules(self, rule: str, arguments: SchemaGraph) -> str:
        call_id = f"""({literal(', "id": "')} {_ID} {literal('"')})?"""
        return f"{rule}: {rule}_body {call_id} {literal(self.tail)}\n{json_rules(f'{rule}_body', arguments)}"


class GraniteParser(NemotronParser):
    """<|tool_call|>[{"name": "f", "arguments": {...}}, ...]. After thinking, the answer is tagged."""

    signature = re.compile(r"<\|tool_call\|>")
    call_start, call_end, list_end = "<|tool_call|>", "]", ""
    gap = padding = ""

    def parse_answer(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        tags = ["</response>"] * (yield from scanner.skips("<response>")) + [self.call_start] * bool(tools)
        while tag := (yield from scanner.until(tags, out.write)):
            if tag == self.call_start:
                yield from self.parse_call(tools, scanner, out)
