"""gpt-oss: a reply is several messages, each with a header that names its channel."""

import re

from ringlet.text.blocks import Transcript
from ringlet.text.json_rules import json_arguments
from ringlet.text.lark import literal
from ringlet.text.scanner import Reading, Scanner
from ringlet.text.syntaxes.base import Start, Syntax
from ringlet.text.wishes import Schema, Tools

_MESSAGE, _END = "<|message|>", "<|end|>"


class Harmony(Syntax):
    """A call names its tool before its channel or after it."""

    signs = ("<|channel|>", _MESSAGE)
    think, end_think, gap, padding = f"<|channel|>analysis{_MESSAGE}", _END, "<|start|>assistant", ""
    always_thinks = one_call = True
    answer_header, call_header = f"<|channel|>final{_MESSAGE}", "<|channel|>commentary"
    opener, closer = " to=functions.", ""
    controls = ("<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE, _END)

    def call_rules(self, rule: str, name: str, parameters: Schema | None) -> str:
        header = f'"<|channel|>commentary"? (" "? "<|constrain|>"? "json")? "{_MESSAGE}"'
        return f"{rule}: {literal(name)} {header} {rule}_body\n{json_arguments(f'{rule}_body', parameters)}"

    def read_call(self, tools: Tools, scanner: Scanner, out: Transcript) -> Reading[None]:
        header, tag = yield from scanner.collect([_MESSAGE])
        if tag and (name := re.split(r"[\s<]", header)[0]):
            out.call(name if name in tools else name.removesuffix("json"))
            yield from scanner.until([_END], out.arguments)

    def read(self, start: Start, tools: Tools, scanner: Scanner, out: Transcript) -> Reading[None]:
        if start != "answer":
            yield from scanner.until([_END], out.think if start == "thinking" else out.write)
        while True:
            header, tag = yield from scanner.collect([_MESSAGE, self.opener] if tools else [_MESSAGE])
            if not tag:
                return
            out.end_section()
            if tag == self.opener:
                yield from self.read_call(tools, scanner, out)
            else:
                yield from scanner.until([_END], out.think if "analysis" in header else out.write)
