"""Parses GBNF, llama.cpp's notation for grammars."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

from ringlet.errors import InputError

MAX_NESTING, MAX_REPEAT = 256, 1 << 20
LAST_CODE_POINT = 0x10FFFF

_SPACE = r"(?:\s|\#[^\r\n]*)*+"
_LEXEME = re.compile(
    rf"""(?P<rule>[\w-]++){_SPACE}::=
    | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*+)"
    | \[(?P<chars>(?:[^\]\\]|\\.)*+)\]
    | (?P<token>!?<[^>]*>)
    | \{{\s*(?P<count>[0-9]{{0,18}}\s*(?:,\s*[0-9]{{0,18}})?)\s*\}}
    | (?P<sign>[()|.*+?])
    | (?P<end>\Z)""",
    re.VERBOSE | re.DOTALL,
)
_SKIP = re.compile(_SPACE)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(eq=False)
class Chars:
    ranges: tuple[tuple[int, int], ...]  # inclusive code points, sorted and disjoint


@dataclass(eq=False)
class Token:
    id: int
    negated: bool


@dataclass(eq=False)
class Ref:
    name: str


@dataclass(eq=False)
class Seq:
    items: "list[Node]"


@dataclass(eq=False)
class Alt:
    items: "list[Node]"


@dataclass(eq=False)
class Repeat:
    item: "Node"
    low: int
    high: int | None


Node = Chars | Token | Ref | Seq | Alt | Repeat
Rules = dict[str, Node]


def parse_gbnf(source: str, token_id: Callable[[str], int | None]) -> Rules:
    """Return each rule's body by its name. `token_id` looks up a token such as `<think>`."""
    return _Parser(source.removeprefix("\ufeff"), token_id).rules()


class _Parser:
    def __init__(self, source: str, token_id: Callable[[str], int | None]) -> None:
        self._source, self._token_id = source, token_id
        self._used: dict[str, int] = {}  # where each name is first used
        self._start = self._end = 0
        self._kind = self._value = ""
        self._advance()

    def rules(self) -> Rules:
        rules: Rules = {}
        while self._kind != "end":
            if self._kind != "rule":
                self._fail("a rule such as root ::= must start here")
            name = self._advance()
            rules[name] = self._alternatives(0)
        for name, start in self._used.items():
            if name not in rules:
                self._start = start
                self._fail(f"the rule {name[:80]!r} is not defined")
        if "root" not in rules:
            raise InputError("The grammar has no rule named root. Add one.")
        return rules

    def _alternatives(self, depth: int) -> Node:
        options = [self._sequence(depth)]
        while self._takes("|"):
            options.append(self._sequence(depth))
        return options[0] if len(options) == 1 else Alt(options)

    def _sequence(self, depth: int) -> Node:
        items: list[Node] = []
        while self._kind not in ("rule", "end") and not (self._kind == "sign" and self._value in "|)"):
            item, nesting = self._item(depth), depth
            while bounds := self._bounds():
                item, nesting = Repeat(item, *bounds), self._deeper(nesting)
            items.append(item)
        return items[0] if len(items) == 1 else Seq(items)

    def _item(self, depth: int) -> Node:
        if self._takes("("):
            inner = self._alternatives(self._deeper(depth))
            if not self._takes(")"):
                self._fail("a ) is missing")
            return inner
        item: Node
        match self._kind, self._value:
            case "name", name:
                self._used.setdefault(name, self._start)
                item = Ref(name)
            case "text", text:
                points = map(self._code_point, _CHARACTER.findall(text))
                item = Seq([_chars([(point, point)]) for point in points])
            case "chars", listed:
                item = self._class(listed)
            case "token", token:
                item = self._token(token)
            case "sign", ".":
                item = _chars([], negated=True)
            case _:
                self._fail("there is nothing to repeat")
        self._advance()
        return item

    def _bounds(self) -> tuple[int, int | None] | None:
        if self._kind == "sign" and self._value in _REPEATS:
            return _REPEATS[self._advance()]
        if self._kind != "count":
            return None
        first, comma, last = (part.strip() for part in self._value.partition(","))
        low, high = int(first or 0), int(last) if last else None if comma else int(first or 0)
        if not (first or last) or low > MAX_REPEAT or (high is not None and high < low):
            self._fail(f"a count must be like {{2}} or {{2,5}}, and start at {MAX_REPEAT:,} at most")
        self._advance()
        return low, None if high is not None and high > MAX_REPEAT else high

    def _class(self, listed: str) -> Node:
        pieces, ranges = _CHARACTER.findall(listed.removeprefix("^"))[::-1], []
        if not pieces:
            return Seq([])  # as in llama.cpp
        while pieces:
            low = high = self._code_point(pieces.pop())
            if len(pieces) > 1 and pieces[-1] == "-":
                pieces.pop()
                high = self._code_point(pieces.pop())
            ranges.append((low, high))
        return _chars(ranges, negated=listed.startswith("^"))

    def _token(self, spelling: str) -> Token:
        text = spelling.removeprefix("!")
        numbered = re.fullmatch(r"<\[([0-9]{1,9})\]>", text)
        if (token := int(numbered[1]) if numbered else self._token_id(text)) is None:
            self._fail(f"the model has no token {text[:80]!r}")
        return Token(token, text != spelling)

    def _code_point(self, piece: str) -> int:
        if len(piece) > 2:
            return int(piece[2:], 16)
        if len(piece) == 2 and piece[1].isalnum() and piece[1] not in _ESCAPES:
            self._fail(f"the escape {piece} is unknown or incomplete")
        return ord(_ESCAPES.get(piece[1:], piece[-1]))

    def _deeper(self, depth: int) -> int:
        if depth == MAX_NESTING:
            self._fail(f"it is nested over {MAX_NESTING} deep")
        return depth + 1

    def _takes(self, sign: str) -> bool:
        return (self._kind, self._value) == ("sign", sign) and bool(self._advance())

    def _advance(self) -> str:
        """Move to the next lexeme, and return the value of the one before."""
        space = _SKIP.match(self._source, self._end)
        self._start, passed = space.end() if space else self._end, self._value
        if not (found := _LEXEME.match(self._source, self._start)) or not found.lastgroup:
            self._fail(f"{self._source[self._start :][:20]!r} is unexpected or not closed")
        self._kind, self._value, self._end = found.lastgroup, found[found.lastgroup], found.end()
        return passed

    def _fail(self, cause: str) -> NoReturn:
        line = self._source.count("\n", 0, self._start) + 1
        raise InputError(f"The grammar cannot be read at line {line} ({cause}). Correct it.")


def _chars(ranges: Iterable[tuple[int, int]], *, negated: bool = False) -> Chars:
    """Return the characters in `ranges`, or all others. UTF-8 has no surrogates."""
    given = [(low, high) for low, high in ranges if low <= high]
    return Chars(_complement([*(given if negated else _complement(given)), (0xD800, 0xDFFF)]))


def _complement(ranges: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    gaps, start = [], 0
    for low, high in sorted([*ranges, (LAST_CODE_POINT + 1, LAST_CODE_POINT + 1)]):
        if start < low <= LAST_CODE_POINT + 1:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)
