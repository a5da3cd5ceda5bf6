"""What a syntax says, and the parser of those whose sections lie between tags."""

import json
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Literal

from ringlet.text.blocks import Transcript
from ringlet.text.scanner import Reading, Scanner
from ringlet.text.wishes import Schema, Tools

# Where the prompt leaves the model: in its thinking, free to think, past thinking, or amid its answer.
Start = Literal["thinking", "either", "answer", "continuing"]


class Syntax(ABC):
    """A reply is [think, thoughts, end_think, gap], then answer_header and text, or calls."""

    signs: tuple[str, ...]  # its template holds them all
    think, end_think, gap = "<think>", "</think>", "\n\n"
    padding = "\n"  # inside the thinking's tags
    always_thinks = False  # even if the template does not open the thinking
    answer_header = call_header = ""
    opener, closer = "<tool_call>", "</tool_call>"
    opens_anywhere = True  # else only where the answer begins
    one_call = False  # in a message
    controls: tuple[str, ...] = ()  # the control tokens that it uses

    @abstractmethod
    def call_rules(self, rule: str, name: str, parameters: Schema | None) -> str:
        """Lark that defines `rule` as what follows the opener. With no `parameters`, any arguments do."""

    @abstractmethod
    def read_call(self, tools: Tools, scanner: Scanner, out: Transcript) -> Reading[None]:
        """From after the opener."""

    def opens_call(self, tools: Tools, answer: str) -> bool | None:
        """Whether an answer that begins so is a call, if none may open later. None while it is unclear."""
        return False

    def read(self, start: Start, tools: Tools, scanner: Scanner, out: Transcript) -> Reading[None]:
        if start == "thinking" or (start == "either" and (yield from scanner.skips(self.think))):
            out.end_section()
            yield from self._read_thinking(tools, scanner, out)
            out.end_section()
        while (opens := self.opens_call(tools, scanner.text)) is None and not scanner.ended:
            yield
        if opens and (yield from scanner.skips(self.opener)):
            yield from self.read_call(tools, scanner, out)
        while (yield from scanner.until([self.opener] if tools and self.opens_anywhere else [], out.write)):
            yield from self.read_call(tools, scanner, out)

    def _read_thinking(self, tools: Tools, scanner: Scanner, out: Transcript) -> Reading[None]:
        """A call counts here only if it is whole and sound, for thoughts may just mention one."""
        tags = [self.end_think, self.opener] if tools and self.closer else [self.end_think]
        tag = yield from scanner.until(tags, out.think)
        while tag == self.opener:
            body, tag = yield from scanner.collect([*tags, self.closer])
            if tag != self.closer:
                out.think(self.opener + body)
                continue
            if not self._copy_call(tools, body + tag, out):
                out.think(self.opener + body + tag)
            tag = yield from scanner.until(tags, out.think)

    def _copy_call(self, tools: Tools, text: str, out: Transcript) -> bool:
        trial = Transcript()
        next(self.read_call(tools, Scanner(text, ended=True), trial), None)
        with suppress(ValueError, RecursionError):
            (block,) = trial.blocks
            if block.name in tools and isinstance(json.loads(block.text), dict):
                out.call(block.name)
                out.arguments(block.text)
                return True
        return False
