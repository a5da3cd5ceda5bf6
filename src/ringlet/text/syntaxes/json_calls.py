"""Calls as one JSON object, with the name and then the arguments."""

import re

from ringlet.text.blocks import Transcript
from ringlet.text.lark import json_arguments, literal
from ringlet.text.scanner import Reading, Scanner, discard
from ringlet.text.syntaxes.base import Syntax
from ringlet.text.wishes import Schema, Tools


class Hermes(Syntax):
    r"""<tool_call>\n{"name": "f", "arguments": {...}}\n</tool_call>"""

    signs: tuple[str, ...] = ("<tool_call>",)
    before_name, key, after_arguments = '\n{"name": ', '"arguments":', "}\n"

    def call_rules(self, rule: str, name: str, parameters: Schema | None) -> str:
        head, tail = f'{self.before_name}"{name}", {self.key} ', self.after_arguments + self.closer
        return (
            f"{rule}: {literal(head)} {rule}_json {literal(tail)}\n{rule}_json: {json_arguments(parameters)}"
        )

    def read_call(self, tools: Tools, scanner: Scanner, out: Transcript) -> Reading[None]:
        head, tag = yield from scanner.collect([self.key, self.closer or "}"])
        name = re.search(r'"([^"]*)"\s*,\s*$', head)
        if tag == self.key and name and name[1] in tools:
            out.call(name[1])
            yield from scanner.json_object(out.arguments)
            yield from scanner.until([self.closer or "}"], discard)
        elif tag:
            out.write(self.opener + head + tag)


class Llama3(Hermes):
    """{"name": "f", "parameters": {...}} as the whole answer."""

    signs = ("<|start_header_id|>", '"parameters"')
    opener, closer, opens_anywhere, one_call = '{"name":', "", False, True
    before_name, key, after_arguments = " ", '"parameters":', "}"
