"""Parsers for tool calls written as one JSON object: the name, then the arguments."""

import re

from ringlet.text.grammar.json_rules import CLOSE, COLON, COMMA, SPACE, json_rules
from ringlet.text.grammar.lark import literal
from ringlet.text.grammar.schema_graph import SchemaGraph
from ringlet.text.grammar.schemas import Tools
from ringlet.text.parsers.base import ReplyParser
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Parsing, Scanner, discard

_ARGUMENTS = '"arguments":'


class HermesParser(ReplyParser):
    r"""<tool_call>\n{"name": "f", "arguments": {...}}\n</tool_call>"""

    signature = re.compile("<tool_call>")

    def call_rules(self, rule: str, name: str, arguments: SchemaGraph) -> str:
        head, tail = literal(f'\n{{"name": "{name}", {_ARGUMENTS} '), literal(f"}}\n{self.call_end}")
        return f"{rule}: {head} {rule}_body {tail}\n{json_rules(f'{rule}_body', arguments)}"

    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        head, tag = yield from scanner.collect([_ARGUMENTS, self.call_end])
        name = re.search(r'"([^"]*)"\s*,\s*$', head)
        if tag == _ARGUMENTS and name and name[1] in tools:
            out.call(name[1])
            yield from scanner.json_object(out.arguments)
            yield from scanner.until([self.call_end], discard)
        elif tag:
            out.write(self.call_start + head + tag)


class Llama3Parser(ReplyParser):
    """{"name": "f", "parameters": {...}} as the whole answer, however spaced. "type": "function" may lead.

    An answer may be JSON too, so it is a call only once it has named a tool and come to its parameters.
    """

    signature = re.compile(r'<\|start_header_id\|>[^<]*(<\|[^>]*>\s*)*\{"name": "\w+", "parameters"')
    call_start, call_end, calls_anywhere, single_call = "{", "", False, True

    def call_rules(self, rule: str, name: str, arguments: SchemaGraph) -> str:
        kind, key, function, name_key, quoted = (
            literal(f'"{word}"') for word in ("type", "parameters", "function", "name", name)
        )
        head = (
            f"{SPACE} ({kind} {COLON} {function} {COMMA})? {name_key} {COLON} {quoted} {COMMA} {key} {COLON}"
        )
        return f"{rule}: {head} {rule}_body {CLOSE}\n{json_rules(f'{rule}_body', arguments)}"

    def opens_call(self, tools: Tools, answer: str) -> bool | None:
        tight = re.sub(" ?([{:,]) ?", r"\1", " ".join(answer.split()))
        heads = [
            f'{{{kind}"name":"{name}","parameters":' for name in tools for kind in ("", '"type":"function",')
        ]
        if tight.startswith(tuple(heads)):
            return True
        return None if any(head.startswith(tight) for head in heads) else False

    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        if head := re.search(r'"([^"]*)"\s*,\s*"parameters"\s*:', scanner.text):
            out.call(head[1])
        yield from scanner.json_object(out.arguments)
        yield from scanner.until(["}"], discard)
