"""`ReplyParser`, the base class of the tool-call and reasoning parsers."""

import copy
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, Self

from ringlet.text.grammar.lark import literal
from ringlet.text.grammar.schema_graph import SchemaGraph
from ringlet.text.grammar.schemas import Tools
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Parsing, Scanner

# Where a reply starts: inside reasoning, free to begin reasoning, after reasoning, or mid-answer.
ReplyStart = Literal["thinking", "either", "answer", "continuing"]


class ReplyParser(ABC):
    """A reply format: optionally think_start, reasoning, think_end and gap; then an answer or tool calls."""

    signature: re.Pattern[str]  # found in what a template of this format writes
    think_start, think_end, gap = "<think>", "</think>", "\n\n"
    padding = "\n"  # just inside the reasoning tags
    always_thinks = False  # even if the template does not open the thinking
    effort_variable = "reasoning_effort"  # the template's name for it
    answer_header = call_header = ""
    call_start, call_end = "<tool_call>", "</tool_call>"
    calls_anywhere = True  # if False, a call may only start the answer
    max_opening = 256  # bytes that `begun_call` needs to see
    single_call = False  # at most one call per message
    id_length = 0  # of the ids of calls, if the template takes no other
    other_markers: tuple[str, ...] = ()
    controls: tuple[str, ...] = ()  # the control tokens among the markers, which are read as text

    @property
    def markers(self) -> tuple[str, ...]:
        return self.think_start, self.think_end, self.call_start, self.call_end, *self.other_markers

    def adapted(self, thinking_tags: tuple[str, str], control_tokens: Iterable[str]) -> Self:
        """Return this format as a model with these tags and control tokens writes it."""
        own = copy.copy(self)
        if not self.always_thinks and thinking_tags != (self.think_start, self.think_end):
            (own.think_start, own.think_end), own.gap, own.padding = thinking_tags, "", ""
        markers = " ".join(own.markers)
        own.controls = tuple(text for text in control_tokens if len(text) > 1 and text in markers)
        return own

    @abstractmethod
    def call_rules(self, rule: str, name: str, arguments: SchemaGraph) -> str:
        """Return Lark defining `rule` as the text after `call_start`."""

    @property
    def next_call(self) -> str:
        """Lark for the text between one call's rule and the next's."""
        return literal(f"\n{self.call_start}")

    def calls_rule(self, several: bool) -> str:
        """Return Lark for all that follows `call_start`, given the rule `call`."""
        return "call " + f"({self.next_call} call)*" * several

    def begun_call(self, tools: Tools, text: bytes) -> bytes | None:
        """If a call opens in `text`, return as much of its rule's text as has been written."""
        _, tag, rest = text.partition(self.call_start.encode())
        return rest if tag else None

    @abstractmethod
    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        """Parse one tool call, or one list of them, into `out`, starting just after `call_start`."""

    def opens_call(self, tools: Tools, answer: str) -> bool | None:
        """Without `calls_anywhere`, return whether `answer` starts a call, or None if it is undecided."""
        return False

    def parse(self, start: ReplyStart, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        if start == "thinking" or (start == "either" and (yield from scanner.skips(self.think_start))):
            out.end_section()
            yield from self._parse_thinking(tools, scanner, out)
            out.end_section()
        while (opens := self.opens_call(tools, scanner.text)) is None and not scanner.ended:
            yield
        if opens and (yield from scanner.skips(self.call_start)):
            yield from self.parse_call(tools, scanner, out)
        yield from self.parse_answer(tools, scanner, out)

    def parse_answer(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        tags = [self.call_start] if tools and self.calls_anywhere else []
        while (yield from scanner.until(tags, out.write)):
            yield from self.parse_call(tools, scanner, out)

    def _parse_thinking(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        """Parse reasoning. A tool call in it counts only if complete and valid, as it may be a mention."""
        tags = [self.think_end, self.call_start] if tools and self.call_end else [self.think_end]
        tag = yield from scanner.until(tags, out.think)
        while tag == self.call_start:
            body, tag = yield from scanner.collect([*tags, self.call_end])
            if tag != self.call_end:
                out.think(self.call_start + body)
                continue
            if not self._copy_call(tools, body + tag, out):
                out.think(self.call_start + body + tag)
            tag = yield from scanner.until(tags, out.think)

    def _copy_call(self, tools: Tools, text: str, out: BlockWriter) -> bool:
        trial = BlockWriter()
        next(self.parse_call(tools, Scanner(text, ended=True), trial), None)
        with suppress(ValueError, RecursionError):
            calls = trial.blocks
            if calls and all(
                call.name in tools and isinstance(json.loads(call.text), dict) for call in calls
            ):
                for call in calls:
                    out.call(call.name)
                    out.arguments(call.text)
                return True
        return False
