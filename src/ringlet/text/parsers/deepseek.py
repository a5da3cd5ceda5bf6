"""DeepSeek's three syntaxes for tool calls. Their bars are U+FF5C, and their low blocks U+2581."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ringlet.text.grammar.schema_graph import SchemaGraph
from ringlet.text.grammar.schemas import Schema
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.call_lists import CallListParser
from ringlet.text.parsers.scanner import Parsing, Scanner
from ringlet.text.parsers.xml_calls import XmlParser

_BEGIN, _SEP, _END = (f"<\uff5ctool▁{name}\uff5c>" for name in ("call▁begin", "sep", "call▁end"))
_DSML = "\uff5cDSML\uff5c"


class DeepSeekParser(CallListParser):
    """V3.1: a token, the name, a token, the arguments in JSON, and a token."""

    signature = re.compile(_BEGIN)
    call_start, call_end = "<\uff5ctool▁calls▁begin\uff5c>", "<\uff5ctool▁calls▁end\uff5c>"
    name_start, name_end, tail, other_markers = _BEGIN, _SEP, _END, (_BEGIN, _SEP, _END)
    gap = padding = ""

    def rest_rules(self, rule: str, arguments: SchemaGraph) -> str:
        """The two tokens that may follow a call begin alike, and llguidance would have that spelled out."""
        return super().rest_rules(rule, arguments) + '\n%llguidance {"no_forcing": true}'


class DeepSeekR1Parser(DeepSeekParser):
    """V3 and R1: the word `function` stands where V3.1 has the name, and the JSON is in a fenced block."""

    signature = re.compile(f"{_BEGIN}function{_SEP}")
    name_start, name_end, tail, separator = f"{_BEGIN}function{_SEP}", "\n```json\n", f"\n```{_END}", "\n"
    gap, padding = "\n\n", "\n"


class DsmlParser(CallListParser, XmlParser):
    """V3.2 and V4: `invoke` elements, whose `parameter` elements say whether they hold a string or JSON."""

    list_start, name_start, name_end, call_header = "\n", f'<{_DSML}invoke name="', '">\n', "\n\n"
    key_start, arguments_end = f'<{_DSML}parameter name="', f"</{_DSML}invoke>\n"
    value_end = ends_value = f"</{_DSML}parameter>\n"
    gap = padding = ""

    def __init__(self, element: str) -> None:
        self.call_start, self.call_end = f"<{_DSML}{element}>", f"</{_DSML}{element}>"
        self.signature = re.compile(self.call_start)

    @property
    def value_starts(self) -> Sequence[str]:
        return '" string="false">', '" string="true">'

    def rest_rules(self, rule: str, arguments: SchemaGraph) -> str:
        rules = self.argument_rules(f"{rule}_all", arguments, "")
        return f'{rule}: "\\n"? {rule}_all\n{rules}'  # V4 writes an empty line where there is no argument.

    def parse_rest(self, schema: Schema, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        yield from self.parse_arguments(schema, scanner, out)

    def parse_key(self, scanner: Scanner) -> Parsing[tuple[str, bool]]:
        key, tag = yield from scanner.collect(self.value_starts)
        return key, tag == self.value_starts[True]

    def write_rest(self, arguments: Mapping[str, Any]) -> str:
        def parameter(key: str, value: Any) -> str:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            return self.key_start + key + self.value_starts[isinstance(value, str)] + text + self.value_end

        return "".join(map(parameter, arguments, arguments.values())) + self.arguments_end
