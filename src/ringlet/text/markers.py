"""Finding markers such as <|im_end|> in text, and quoting them so that they are not found."""

import re
from collections.abc import Iterable

from ringlet.errors import InputError

# A quoted marker has this after its first character. It is a lone surrogate, which no valid text holds.
_QUOTE = "\ud800"


class Markers:
    def __init__(self, markers: Iterable[str]) -> None:
        longest_first = sorted(markers, key=len, reverse=True)
        either = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._whole = re.compile(f"({either})")
        self._first_character = re.compile(f"(?={either}).", re.DOTALL)

    def quote(self, text: str) -> str:
        return self._first_character.sub(rf"\g<0>{_QUOTE}", checked(text))

    def split(self, text: str) -> list[str]:
        """Plain text at even places, with its quoting undone, and markers at odd places."""
        return [piece.replace(_QUOTE, "") for piece in self._whole.split(text)]


def checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not valid Unicode at character {error.start}. Give it as UTF-8."
        ) from None
    return text
