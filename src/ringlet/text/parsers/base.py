"""What a syntax says, and the parser of those whose sections lie between tags."""

import json
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Literal

from ringlet.text.grammar.schemas import Schema, Tools
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Parsing, Scanner

# Where the prompt leaves the model: in its thinking, free to think, past thinking, or amid its answer.
ReplyStart = Literal["thinking", "either", "answer", "continuing"]


class ReplyParser(ABC):
    """A reply is [think, thoughts, end_think, gap], then answer_header and text, or calls."""

    signature: tuple[str, ...]  # its template holds them all
    think_start, think_end, gap = "<think>", "</think>", "\n\n"
    padding = "\n"  # inside the thinking's tags
    always_thinks = False  # even if the template does not open the thinking
    answer_header = call_header = ""
    call_start, call_end = "<tool_call>", "</tool_call>"
    calls_anywhere = True  # else only where the answer begins
    single_call = False  # in a message
    controls: tuple[str, ...] = ()  # the control tokens that it uses

    @abstractmethod
    def call_rules(self, rule: str, name: str, parameters: Schema | None) -> str:
        """Lark that defines `rule` as what follows the opener. With no `parameters`, any arguments do."""

    @abstractmethod
    def parse_call(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        """From after the opener."""

    def opens_call(self, tools: Tools, answer: str) -> bool | None:
        """Whether an answer that begins so is a call, if none may open later. None while it is unclear."""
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
        while (
            yield from scanner.until([self.call_start] if tools and self.calls_anywhere else [], out.write)
        ):
            yield from self.parse_call(tools, scanner, out)

    def _parse_thinking(self, tools: Tools, scanner: Scanner, out: BlockWriter) -> Parsing[None]:
        """A call counts here only if it is whole and sound, for thoughts may just mention one."""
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
            (block,) = trial.blocks
            if block.name in tools and isinstance(json.loads(block.text), dict):
                out.call(block.name)
                out.arguments(block.text)
                return True
        return False
