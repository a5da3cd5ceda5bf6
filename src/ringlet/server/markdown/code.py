"""Highlights a block of code with Pygments."""

from collections.abc import Iterator
from functools import lru_cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, _TokenType
from pygments.util import ClassNotFound

from ringlet.server.markdown.nodes import Element

# Each class has a colour in the page's style sheet.
_CLASSES = {
    "comment": (Comment,),
    "keyword": (Keyword, Operator.Word, Name.Tag),
    "string": (String, Generic.Inserted),
    "constant": (Number, Name.Builtin, Name.Constant, Name.Attribute, Name.Variable),
    "name": (Name.Function, Name.Class, Name.Decorator, Generic.Heading, Generic.Subheading),
    "deleted": (Generic.Deleted,),
}


def code_block(source: str, language: str) -> Element:
    """Return a `pre`. Each line is an element, so a browser lays out only the last while the code grows."""
    lines = [Element("span", {}, [])]
    for kind, text in _highlighted(source.removesuffix("\n"), language):
        for piece in text.splitlines(keepends=True):
            lines[-1].add(Element("span", {"class": kind}, [piece]) if kind else piece)
            if piece.endswith("\n"):
                lines.append(Element("span", {}, []))
    return Element("pre", {"data-language": language}, [Element("code", {}, [*lines])])


def _highlighted(source: str, language: str) -> Iterator[tuple[str, str]]:
    tokens = list(_lexer(language.lower()).get_tokens(source + "\n"))
    if "".join(text for _, text in tokens) != source + "\n":  # A few lexers change the text.
        yield "", source
        return
    for index, (token, text) in enumerate(tokens, 1):
        yield _class_of(token), text[:-1] if index == len(tokens) else text


@lru_cache(1024)
def _class_of(token: _TokenType) -> str:
    return next((name for name, kinds in _CLASSES.items() if any(token[: len(k)] == k for k in kinds)), "")


@lru_cache(64)
def _lexer(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language, stripnl=False, startinline=True)
    except ClassNotFound:
        return _lexer("text")
