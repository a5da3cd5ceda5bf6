"""Finds special tokens such as <|im_end|> in text, and escapes them so that they encode as plain text."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from ringlet.errors import InputError

# Escaping inserts this after a token's first character. It is a lone surrogate, which valid text never has.
_ESCAPE = "\ud800"
_TREE_DEPTH = 16


class SpecialTokens:
    def __init__(self, special_tokens: Iterable[str]) -> None:
        either = _longest_of(sorted(special_tokens)) or "(?!)"
        self._whole = re.compile(either)
        self._first_character = re.compile(f"(?={either}).", re.DOTALL)

    def escape(self, text: str) -> str:
        if not self._whole.search(checked(text)):  # a fast path: searching is much quicker
            return text
        return self._first_character.sub(rf"\g<0>{_ESCAPE}", text)

    def split(self, text: str) -> Iterator[str]:
        """Yield unescaped plain text at even positions, and special tokens at odd positions."""
        start = 0
        for found in self._whole.finditer(text):
            yield text[start : found.start()].replace(_ESCAPE, "")
            yield found[0]
            start = found.end()
        yield text[start:].replace(_ESCAPE, "")


def _longest_of(texts: list[str], depth: int = _TREE_DEPTH) -> str:
    """Build a longest-match regex for sorted `texts` as a trie, since Gemma has thousands of them."""
    if len(texts) < 2 or not depth:
        return "|".join(map(re.escape, reversed(texts)))  # reversed: a text precedes its prefixes
    branches = [
        f"{re.escape(first)}(?:{_longest_of([text[1:] for text in group], depth - 1)})"
        for first, group in groupby(texts, key=lambda text: text[:1])
    ]
    return "|".join(reversed(branches))


def checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not valid Unicode at character {error.start}. Give it as UTF-8."
        ) from None
    return text
