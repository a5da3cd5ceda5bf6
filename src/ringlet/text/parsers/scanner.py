"""A scanner over streamed text, which lets a parser be written as if it had the whole reply.

A parser is a generator that yields when it needs more text, so its result does not depend on the chunking.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]
Emit = Callable[[str], object]

_JSON_SIGNS = re.compile(r'\\.?|["{}]', re.DOTALL)


def discard(text: str) -> None:
    pass


class Scanner:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text, self.ended = text, ended

    def until(self, tags: Sequence[str], emit: Emit) -> Parsing[str]:
        """Emit the text before the first of `tags`, then consume and return that tag ("" at the end)."""
        while True:
            if found := [(at, tag) for tag in tags if (at := self.text.find(tag)) >= 0]:
                at, tag = min(found)
                emit(self._take(at))
                self._take(len(tag))
                return tag
            emit(self._take(len(self.text) if self.ended else start_of_possible(tags, self.text)))
            if self.ended:
                return ""
            yield

    def collect(self, tags: Sequence[str]) -> Parsing[tuple[str, str]]:
        pieces: list[str] = []
        tag = yield from self.until(tags, pieces.append)
        return "".join(pieces), tag

    def skips(self, tag: str, *, after_spaces: bool = True) -> Parsing[bool]:
        """Consume `tag` if it comes next, and return whether it did."""
        while not (rest := self.text.lstrip() if after_spaces else self.text).startswith(tag):
            if self.ended or not tag.startswith(rest):
                return False
            yield
        self.text = rest[len(tag) :]
        return True

    def skips_whole_or_cut(self, tag: str) -> Parsing[None]:
        """Consume `tag` if it comes next, or as much of it as came before the end."""
        if not (yield from self.skips(tag)) and tag.startswith(self.text.lstrip()):
            self.text = ""

    def json_object(self, emit: Emit) -> Parsing[None]:
        """Emit the next JSON object, up to its closing brace."""
        if not (yield from self.until(["{"], discard)):
            return
        emit("{")
        depth, quoted = 1, False
        while True:
            settled = len(self.text)
            for sign in _JSON_SIGNS.finditer(self.text):
                quoted ^= sign[0] == '"'
                depth += 0 if quoted else {"{": 1, "}": -1}.get(sign[0], 0)
                if not depth or sign[0] == "\\":  # a trailing backslash waits for the next character
                    settled = sign.start() if depth else sign.end()
                    break
            emit(self._take(settled))
            if not depth or self.ended:
                return
            yield

    def _take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken


def start_of_possible(tags: Sequence[str], text: str) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of one of `tags`."""
    for start in range(max(len(text) - max(map(len, tags), default=0), 0), len(text)):
        if any(tag.startswith(text[start:]) for tag in tags):
            return start
    return len(text)
