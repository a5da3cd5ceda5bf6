"""The base of the syntaxes that put all of a message's calls between one pair of tags."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ringlet.text.grammar.json_rules import json_rules
from ringlet.text.grammar.lark import literal
from ringlet.text.grammar.schema_graph import SchemaGraph
from ringlet.text.grammar.schemas import Schema, Tools
from ringlet.text.parsers.base import ReplyParser
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Parsing, Scanner


class CallListParser(ReplyParser):
    """call_start, list_start, calls with `separator` between them, list_end and call_end.

    A call is name_start, the name, name_end, the arguments and `tail`. The arguments are JSON by default.
    """

    list_start = separator = list_end = name_start = name_end = tail = ""

    def calls_rule(self, several: bool) -> str:
        start, between = (literal(text) if text else "" for text in (self.list_start, self.separator))
        return f"{start} call {f'({between} call)*' * several} {literal(self.list_end + self.call_end)}"

    def call_rules(self, rule: str, name: str, arguments: SchemaGraph) -> str:
        head = literal(self.name_start + name + self.name_end)
        return f"{rule}: {head} {rule}_rest\n{self.rest_rules(f'{rule}_rest', arguments)}"

    def rest_rules(self, rule: str, arguments: SchemaGraph) -> str:
        """Define `rule` as the arguments and the tail."""
        return f"{rule}: {rule}_body {literal(self.tail)}\n{json_rules(f'{rule}_body', arguments)}"

    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        unread = self.call_start  # A list that begins with no call is text.
        while (found := (yield from scanner.collect([self.name_end, self.call_end])))[1] == self.name_end:
            name = found[0].rpartition(self.name_start)[2].strip()
            if name not in tools:
                break
            out.call(name)
            unread = ""
            yield from self.parse_rest(tools[name], scanner, out)
        if found[1] and (unread or found[1] != self.call_end):
            out.write(unread + "".join(found))

    def parse_rest(self, schema: Schema, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        yield from scanner.json_object(out.arguments)

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Write calls, each a name with arguments, for a template that cannot."""
        each = (self.name_start + x["name"] + self.name_end + self.write_rest(x["arguments"]) for x in calls)
        return self.call_start + self.list_start + self.separator.join(each) + self.list_end + self.call_end

    def write_rest(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False, default=str) + self.tail


class NemotronParser(CallListParser):
    """<TOOLCALL>[{"name": "f", "arguments": {...}}, ...]</TOOLCALL>, as in Nemotron Nano 2."""

    signature = re.compile(r"<TOOLCALL>\[")
    call_start, call_end, list_start, separator, list_end = "<TOOLCALL>", "</TOOLCALL>", "[", ", ", "]"
    name_start, name_end, tail = '{"name": "', '", "arguments": ', "}"
