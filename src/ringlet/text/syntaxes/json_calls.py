"""Calls as one JSON object, with the name and then the arguments."""

import re

from ringlet.text.blocks import Transcript
from ringlet.text.json_rules import CLOSE, COLON, COMMA, SPACE, json_arguments
from ringlet.text.lark import literal
from ringlet.text.scanner import Reading, Scanner, discard
from ringlet.text.syntaxes.base import Syntax
from ringlet.text.wishes import Schema, Tools

_ARGUMENTS = '"arguments":'


class Hermes(Syntax):
    r"""<tool_call>\n{"name": "f", "arguments": {...}}\n</tool_call>"""

    signs = ("<tool_call>",)

    def call_rules(self, rule: str, name: str, parameters: Schema | None) -> str:
        head, tail = literal(f'\n{{"name": "{name}", {_ARGUMENTS} '), literal(f"}}\n{self.closer}")
        return f"{rule}: {head} {rule}_body {tail}\n{json_arguments(f'{rule}_body', parameters)}"

    def read_call(self, tools: Tools, scanner: Scanner, out: Transcript) -> Reading[None]:
        head, tag = yield from scanner.collect([_ARGUMENTS, self.closer])
        name = re.search(r'"([^"]*)"\s*,\s*$', head)
        if tag == _ARGUMENTS and name and name[1] in tools:
            out.call(name[1])
            yield from scanner.json_object(out.arguments)
            yield from scanner.until([self.closer], discard)
        elif tag:
            out.write(self.opener + head + tag)


class Llama3(Syntax):
    """{"name": "f", "parameters": {...}} as the whole answer, however spaced. "type": "function" may lead.

    An answer may be JSON too, so it is a call only once it has named a tool and come to its parameters.
    """

    signs = ("<|start_header_id|>", '"parameters"')
    opener, closer, opens_anywhere, one_call = "{", "", False, True

    def call_rules(self, rule: str, name: str, parameters: Schema | None) -> str:
        kind, key, function, name_key, quoted = (
            literal(f'"{word}"') for word in ("type", "parameters", "function", "name", name)
        )
        head = (
            f"{SPACE} ({kind} {COLON} {function} {COMMA})? {name_key} {COLON} {quoted} {COMMA} {key} {COLON}"
        )
        return f"{rule}: {head} {rule}_body {CLOSE}\n{json_arguments(f'{rule}_body', parameters)}"

    def opens_call(self, tools: Tools, answer: str) -> bool | None:
        tight = re.sub(" ?([{:,]) ?", r"\1", " ".join(answer.split()))
        heads = [
            f'{{{kind}"name":"{name}","parameters":' for name in tools for kind in ("", '"type":"function",')
        ]
        if tight.startswith(tuple(heads)):
            return True
        return None if any(head.startswith(tight) for head in heads) else False

    def read_call(self, tools: Tools, scanner: Scanner, out: Transcript) -> Reading[None]:
        if head := re.search(r'"([^"]*)"\s*,\s*"parameters"\s*:', scanner.text):
            out.call(head[1])
        yield from scanner.json_object(out.arguments)
        yield from scanner.until(["}"], discard)
