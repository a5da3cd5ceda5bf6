"""The content blocks of a reply: reasoning, text and tool calls."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ringlet.text.parsers.stop_checker import StopChecker

Kind = Literal["text", "thinking", "call"]


@dataclass(eq=False)
class Block:
    """One content block. A block is append-only, so one thread may read it while another writes."""

    kind: Kind
    name: str = ""  # a call's tool name; the block's text is then its JSON arguments
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter:
    """Collects a parser's output. Whitespace between blocks is dropped; stop strings apply only to text."""

    def __init__(self, stops: Sequence[str] = (), *, calls_may_follow: bool = False) -> None:
        self.blocks: list[Block] = []
        self.answer: list[str] = []  # the pieces of all text blocks
        self.stops = StopChecker(stops)
        self._calls_may_follow = calls_may_follow
        self._spaces, self._at_edge = "", False

    def write(self, text: str) -> None:
        self._add("text", self.stops.add(text.lstrip() if self._at_edge else text))
        self._at_edge &= not text.strip()

    def think(self, text: str) -> None:
        self._add("thinking", text.lstrip() if self._at_edge else text)
        self._at_edge &= not text.strip()

    def call(self, name: str) -> None:
        self.end_section()
        if not self.stops.matched:
            self.blocks.append(Block("call", name))

    def arguments(self, text: str) -> None:
        if text and not self.stops.matched:
            self.blocks[-1].pieces.append(text)

    def end_section(self) -> None:
        self._add("text", self.stops.flush())
        self._spaces, self._at_edge = "", True

    def finish(self) -> None:
        self._add("text", self.stops.flush())
        if self.blocks and self.blocks[-1].kind == "text":
            self._append("text", self._spaces)
        self._spaces = ""

    def _add(self, kind: Kind, text: str) -> None:
        if text and (kind == "thinking" or self._calls_may_follow):
            whole = self._spaces + text
            text = whole.rstrip()
            self._spaces = whole[len(text) :]
        self._append(kind, text)

    def _append(self, kind: Kind, text: str) -> None:
        if text:
            if not self.blocks or self.blocks[-1].kind != kind:
                self.blocks.append(Block(kind))
            self.blocks[-1].pieces.append(text)
            if kind == "text":
                self.answer.append(text)
