"""Text that arrives in pieces, for parsers that are written as if they had it all.

A parser is a generator, which yields when it needs more. So what it finds cannot depend on the cuts.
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
        """Hands on the text before the first of `tags`. Takes and returns that tag; "" at the end."""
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
        """Takes `tag` if it comes next, and otherwise nothing."""
        while not (rest := self.text.lstrip() if after_spaces else self.text).startswith(tag):
            if self.ended or not tag.startswith(rest):
                return False
            yield
        self.text = rest[len(tag) :]
        return True

    def json_object(self, emit: Emit) -> Parsing[None]:
        """Hands on the next object, up to the brace that closes it."""
        if not (yield from self.until(["{"], discard)):
            return
        emit("{")
        depth, quoted = 1, False
        while True:
            settled = len(self.text)
            for sign in _JSON_SIGNS.finditer(self.text):
                quoted ^= sign[0] == '"'
                depth += 0 if quoted else {"{": 1, "}": -1}.get(sign[0], 0)
                if not depth or sign[0] == "\\":  # which waits for what it escapes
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
    """Where the longest end of `text` begins that may yet grow into one of `tags`."""
    for start in range(max(len(text) - max(map(len, tags), default=0), 0), len(text)):
        if any(tag.startswith(text[start:]) for tag in tags):
            return start
    return len(text)
