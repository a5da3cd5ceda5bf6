"""Parses Muse Glimmer's ATEM format: a reply is several messages, each to itself, the user or a tool."""

import re

from ringlet.text.grammar.lark import literal
from ringlet.text.grammar.schema_graph import SchemaGraph
from ringlet.text.grammar.schemas import Tools
from ringlet.text.parsers.base import ReplyStart
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Parsing, Scanner, discard
from ringlet.text.parsers.xml_calls import XmlParser

_MESSAGE, _END = "<|message|>", "<|eom|>"
_CALLS, _END_CALLS, _INVOKE = "<atem:function_calls>", "</atem:function_calls>", '<atem:invoke name="'


class AtemParser(XmlParser):
    r"""` to=f<|message|><atem:function_calls>\n<atem:invoke name="f">\n<atem:parameter name="key">value…`"""

    signature = re.compile(_INVOKE)
    think_start, think_end, gap, padding = f" to=self{_MESSAGE}", _END, "<|start|>assistant", ""
    always_thinks, effort_variable = True, "reasoning_strength"
    answer_header, call_start, call_end = f" to=user{_MESSAGE}", " to=", ""
    other_markers = ("<|start|>", _MESSAGE, _END)
    key_start, value_start, arguments_end = '<atem:parameter name="', '">', "</atem:invoke>"
    value_end = ends_value = "</atem:parameter>\n"

    @property
    def next_call(self) -> str:
        return literal(_END + self.gap + self.call_start)

    def call_rules(self, rule: str, name: str, arguments: SchemaGraph) -> str:
        head, tail = literal(f'{name}{_MESSAGE}{_CALLS}\n{_INVOKE}{name}">\n'), literal(f"\n{_END_CALLS}")
        return f"{rule}: {head} {rule}_rest\n{self.argument_rules(f'{rule}_rest', arguments, tail)}"

    def begun_call(self, tools: Tools, text: bytes) -> bytes | None:
        for header in re.finditer(rf"{self.call_start}([^<\s]+){re.escape(_MESSAGE)}".encode(), text):
            if header[1].decode(errors="replace") in tools.keys() - {"self", "user"}:
                return text[header.start(1) :]
        return None

    def parse(self, start: ReplyStart, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        if start != "answer":
            yield from scanner.until([_END], out.think if start == "thinking" else out.write)
        while True:
            header, tag = yield from scanner.collect([_MESSAGE])
            if not tag:
                return
            out.end_section()
            recipient = header.partition(self.call_start)[2].strip() or "user"
            may_call = recipient in tools or (tools and recipient not in ("self", "user"))
            if may_call and (yield from scanner.skips(_CALLS)):
                yield from self.parse_call(tools, scanner, out)
            else:
                yield from scanner.until([_END], out.think if recipient == "self" else out.write)

    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        while (yield from scanner.until([_INVOKE, _END], discard)) == _INVOKE:
            name, tag = yield from scanner.collect([self.value_start])
            if tag and name not in tools:
                out.write(f"{_CALLS}\n{_INVOKE}{name}{tag}")
                yield from scanner.until([_END], out.write)
                return
            if tag:
                out.call(name)
                yield from self.parse_arguments(tools[name], scanner, out)

    def parse_key(self, scanner: Scanner) -> Parsing[tuple[str, bool]]:
        key, _ = yield from scanner.collect([self.value_start])
        return key, False
