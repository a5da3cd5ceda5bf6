"""Parses tool calls whose values stand bare between tags. Only the tool's schema tells 7 from "7" there."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NoReturn

from ringlet.text.grammar import schemas
from ringlet.text.grammar.json_rules import definitions, tracked
from ringlet.text.grammar.lark import NOTHING, Item, all_but, any_order, literal
from ringlet.text.grammar.raw_strings import ANY, string_terminals
from ringlet.text.grammar.schema_graph import Constants, Leaf, Object, SchemaGraph
from ringlet.text.grammar.schemas import Tools
from ringlet.text.parsers.base import ReplyParser
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Emit, Parsing, Scanner, discard

_FUNCTION, _END_FUNCTION, _PARAMETER, _END = "<function=", "</function>", "<parameter=", "</parameter>"
_PY_LITERALS = {str(value): value for value in (True, False, None)}  # as Qwen's template writes them


class XmlParser(ReplyParser):
    """Each argument is key_start, the key, value_start, the value and value_end."""

    key_start: str
    value_start: str
    value_end: str
    arguments_end: str
    ends_value: str  # A value that is bound by its schema may not hold this.
    python_literals = False

    @property
    def value_starts(self) -> Sequence[str]:
        """All spellings of what stands between a key and its value."""
        return [self.value_start]

    def parse_value(self, scanner: Scanner, emit: Emit) -> Parsing[str]:
        """Emit a value's text, and return its end tag, or "" if the reply ends first."""
        return (yield from scanner.until([self.value_end], emit))

    def free_text(self, head: str, tail: str, lines: list[str]) -> Item:
        """Return the item for an argument that takes any text, and add the rules that it needs."""
        lines.append(f"xml_text[lazy]: {ANY} {literal(self.value_end)}")
        return Item(f"{head} xml_text")

    def argument_rules(self, rule: str, arguments: SchemaGraph, tail: str) -> str:
        """Define `rule` as the arguments, `arguments_end` and the Lark in `tail`."""
        graph = SchemaGraph(arguments.schema, arguments.dropped, flat_root=True)
        lines, nodes, rules = list[str](), list[str](), list[str]()
        for form in map(graph.forms.__getitem__, graph.alternatives(graph.root)):
            assert isinstance(form, Object)
            rules.append(own := f"{rule}{len(rules)}")
            heads = {key: [key + start for start in self.value_starts] for key in form.members}
            values = [(_one_of(heads[key]), node) for key, node in form.members.items() if graph.admits(node)]
            once, repeatable = (
                [self._item(head, node, graph, tail, lines, nodes) for head, node in values],
                [],
            )
            if graph.admits(form.others):
                any_head = f"(/[^<>\\n]+/ {_one_of(self.value_starts)})"
                lines.append(f"{own.upper()}_KEY: {all_but(any_head, chain(*heads.values()))}")
                repeatable.append(self._item(f"{own.upper()}_KEY", form.others, graph, tail, lines, nodes))
            start, end, needed = (
                literal(self.key_start),
                literal(self.arguments_end),
                tracked(graph, form.required),
            )
            lines.append(
                any_order(
                    own, once, repeatable, needed=needed, first=start, between=start, end=f"{end} {tail}"
                )
            )
        lines = [f"{rule}: {' | '.join(rules)}", *lines, definitions(graph, nodes)]
        return "\n".join(dict.fromkeys(lines))

    def parse_arguments(self, root: schemas.Schema, scanner: Scanner, out: BlockWriter) -> Parsing[bool]:
        """Parse up to `arguments_end`, and return whether it came."""
        out.arguments("{")
        comma = ""
        while (
            tag := (yield from scanner.until([self.key_start, self.arguments_end], discard))
        ) == self.key_start:
            key, is_text = yield from self.parse_key(scanner)
            out.arguments(f"{comma}{literal(key)}: ")
            types, comma = schemas.argument_types(root, key), ", "
            if (is_text and "string" in types) or types == {
                "string"
            }:  # It is streamed, as it may be a whole file.
                out.arguments('"')
                if (yield from self.parse_value(scanner, lambda text: out.arguments(literal(text)[1:-1]))):
                    out.arguments('"')
            else:
                pieces: list[str] = []
                yield from self.parse_value(scanner, pieces.append)
                out.arguments(_as_json("".join(pieces), types))
        if tag:
            out.arguments("}")
        return bool(tag)

    def parse_key(self, scanner: Scanner) -> Parsing[tuple[str, bool]]:
        """Return the key, and whether its tag says that the value is a string."""
        key, _ = yield from scanner.collect([">"])
        return key, False

    def _item(
        self, head: str, node: str, graph: SchemaGraph, tail: str, lines: list[str], nodes: list[str]
    ) -> Item:
        """Return the item for one argument. Add its rules to `lines`, and its JSON values to `nodes`."""
        end, texts, options = literal(self.value_end), list[str](), list[str]()
        for each in graph.alternatives(node):
            values: list[Any] = []
            match graph.forms[each]:
                case Leaf(["string"]) as leaf:
                    if not (terminals := string_terminals(leaf, graph.dropped)):
                        return self.free_text(head, tail, lines)
                    texts.append(f"({' & '.join(terminals)})")
                case Constants(values):
                    texts += [
                        literal(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False))
                        for v in values
                    ]
                case form:
                    nodes.append(each)
                    options.append(f"{graph.rule(each)} {end}")
                    kinds = form.kinds if isinstance(form, Leaf) else []
                    values = [
                        value for value in _PY_LITERALS.values() if schemas.TYPE_NAMES[type(value)] in kinds
                    ]
            texts += [literal(str(v)) for v in values if self.python_literals and isinstance(v, bool | None)]
        if texts:
            options.append(name := f"{graph.rule(node).upper()}_BARE")
            # Over bytes, not characters, this is seen at once to match all that follows. Else that takes
            # a search as long as maxLength.
            ended_early = f'((~{NOTHING}) {literal(self.ends_value)} (~""))'
            lines.append(f"{name}: (({' | '.join(texts)}) {end}) & ~{ended_early}")
        return Item(f"{head} ({' | '.join(options)})")


class QwenXmlParser(XmlParser):
    r"""<tool_call>\n<function=f>\n<parameter=key>\nvalue\n</parameter>\n</function>\n</tool_call>

    Qwen3-Coder often leaves out the outer tags. A value ends at a line that holds only </parameter>, or at
    a </parameter> whose next line goes on with the call.
    """

    signature = re.compile(f"{_FUNCTION}.*{_PARAMETER}", re.DOTALL)
    key_start, value_start, value_end, arguments_end = _PARAMETER, ">\n", f"\n{_END}\n", _END_FUNCTION
    ends_value, python_literals = f"{_END}\n", True

    @property
    def next_call(self) -> str:
        return f"{super().next_call}?"

    def call_rules(self, rule: str, name: str, arguments: SchemaGraph) -> str:
        head, tail = literal(f"\n{_FUNCTION}{name}>\n"), literal(f"\n{self.call_end}") + "?"
        return f"{rule}: {head} {rule}_rest\n{self.argument_rules(f'{rule}_rest', arguments, tail)}"

    def free_text(self, head: str, tail: str, lines: list[str]) -> Item:
        more, done = (literal(self.ends_value + tag) for tag in (_PARAMETER, _END_FUNCTION))
        lines += [
            f'xml_text[lazy]: (({ANY} "\\n")? {literal(self.ends_value)}) & ~({ANY} ({more} | {done}) {ANY})',
            f"xml_more[lazy]: ({ANY} {more}) & ~({ANY} {done} {ANY})",
            f"xml_done[lazy]: ({ANY} {done}) & ~({ANY} {more} {ANY})",
        ]
        return Item(head, ("xml_text", "xml_more", f"xml_done {tail}"))

    def begun_call(self, tools: Tools, text: bytes) -> bytes | None:
        if (rest := super().begun_call(tools, text)) is not None:
            return rest
        for bare in re.finditer(rf"{_FUNCTION}([^<>]*)>".encode(), text):
            if bare[1].decode(errors="replace") in tools:
                return b"\n" + text[bare.start() :]
        return None

    def parse_answer(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        while tag := (yield from scanner.until([self.call_start, _FUNCTION] if tools else [], out.write)):
            if tag == _FUNCTION:
                while not (
                    re.search(r"[<>\s]", scanner.text)
                    or scanner.ended
                    or len(scanner.text) > self.max_opening
                ):
                    yield
                name, closed, _ = scanner.text.partition(">")
                if not (closed and name in tools):
                    out.write(tag)
                    continue
                scanner.text = tag + scanner.text
            yield from self.parse_call(tools, scanner, out)

    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        if not (yield from scanner.skips(_FUNCTION)):
            out.write(
                "" if scanner.ended and _FUNCTION.startswith(scanner.text.lstrip()) else self.call_start
            )
            return
        name, tag = yield from scanner.collect([">"])
        if tag:
            out.call(name)
            if (yield from self.parse_arguments(tools.get(name, {}), scanner, out)):
                yield from scanner.skips_whole_or_cut(self.call_end)

    def parse_value(self, scanner: Scanner, emit: Emit) -> Parsing[str]:
        if not (yield from scanner.skips("\n", after_spaces=False)):  # all on one line
            return (yield from scanner.until([f"\n{_END}", _END], emit))
        if (yield from scanner.skips(self.ends_value, after_spaces=False)):
            return self.ends_value
        ends = [self.value_end, self.ends_value + _PARAMETER, self.ends_value + _END_FUNCTION]
        tag = yield from scanner.until(ends, emit)
        scanner.text = tag.partition(self.ends_value)[2] + scanner.text
        return tag


class GlmParser(XmlParser):
    """<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>

    Up to GLM-4.6 a newline follows the name, each key and each value.
    """

    key_start, arguments_end = "<arg_key>", "</tool_call>"
    gap = padding = ""
    other_markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def __init__(self, newline: str) -> None:
        self._newline = newline
        self.value_start, self.value_end = f"</arg_key>{newline}<arg_value>", f"</arg_value>{newline}"
        self.signature, self.ends_value = re.compile(self.value_start), self.value_end

    @property
    def next_call(self) -> str:
        return f'"\\n"? {literal(self.call_start)}'

    def call_rules(self, rule: str, name: str, arguments: SchemaGraph) -> str:
        rest = self.argument_rules(f"{rule}_rest", arguments, "")
        return f"{rule}: {literal(name + self._newline)} {rule}_rest\n{rest}"

    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        name, tag = yield from scanner.collect([self.key_start, self.call_end])
        if tag and name.strip() in tools:
            out.call(name.strip())
            scanner.text = tag + scanner.text
            yield from self.parse_arguments(tools[name.strip()], scanner, out)
        elif tag:
            out.write(self.call_start + name + tag)

    def parse_key(self, scanner: Scanner) -> Parsing[tuple[str, bool]]:
        key, _ = yield from scanner.collect(["</arg_key>"])
        yield from scanner.skips_whole_or_cut("<arg_value>")
        return key, False


def _one_of(texts: Sequence[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def _as_json(text: str, types: set[str]) -> str:
    """Encode `text` as a JSON string, unless it parses as another type that the schema allows."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    spelling = json.dumps(_PY_LITERALS[word]) if (word := text.strip()) in _PY_LITERALS else word
    with suppress(ValueError, RecursionError):
        kind = schemas.TYPE_NAMES[type(json.loads(spelling, parse_constant=refuse))]
        if kind != "string" and (kind in types or "string" not in types):
            return spelling
    return literal(text)
