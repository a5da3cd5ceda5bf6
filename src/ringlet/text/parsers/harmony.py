"""Parses gpt-oss's Harmony format: a reply is several messages, each with a header naming its channel."""

import re

from ringlet.text.grammar.json_rules import json_rules
from ringlet.text.grammar.lark import literal
from ringlet.text.grammar.schema_graph import SchemaGraph
from ringlet.text.grammar.schemas import Tools
from ringlet.text.parsers.base import ReplyParser, ReplyStart
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Parsing, Scanner

_MESSAGE, _END = "<|message|>", "<|end|>"


class HarmonyParser(ReplyParser):
    """In Harmony, a call's header names the tool either before or after the channel."""

    signature = re.compile(r"<\|channel\|>.*<\|message\|>")
    think_start, think_end, gap, padding = f"<|channel|>analysis{_MESSAGE}", _END, "<|start|>assistant", ""
    always_thinks = single_call = True
    answer_header, call_header = f"<|channel|>final{_MESSAGE}", "<|channel|>commentary"
    call_start, call_end = " to=functions.", ""
    other_markers = ("<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE, _END)

    def call_rules(self, rule: str, name: str, arguments: SchemaGraph) -> str:
        header = f'"<|channel|>commentary"? (" "? "<|constrain|>"? "json")? "{_MESSAGE}"'
        return f"{rule}: {literal(name)} {header} {rule}_body\n{json_rules(f'{rule}_body', arguments)}"

    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        header, tag = yield from scanner.collect([_MESSAGE])
        if tag and (name := re.split(r"[\s<]", header)[0]):
            out.call(name if name in tools else name.removesuffix("json"))
            yield from scanner.until([_END], out.arguments)

    def parse(self, start: ReplyStart, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        if start != "answer":
            yield from scanner.until([_END], out.think if start == "thinking" else out.write)
        while True:
            header, tag = yield from scanner.collect([_MESSAGE, self.call_start] if tools else [_MESSAGE])
            if not tag:
                return
            out.end_section()
            if tag == self.call_start:
                yield from self.parse_call(tools, scanner, out)
            else:
                yield from scanner.until([_END], out.think if "analysis" in header else out.write)
