"""A prompt's ids, with what it takes to guide and to read each reply to it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ringlet.text.reply import ReplyText
from ringlet.text.syntaxes import Start, Syntax
from ringlet.text.vocabulary import Vocabulary
from ringlet.text.wishes import Tools

if TYPE_CHECKING:
    from ringlet.text.guide import Guide


class Prompt(NamedTuple):
    """With no `syntax`, all of a reply is text."""

    ids: Sequence[int]
    syntax: Syntax | None = None
    start: Start = "answer"
    tools: Tools = {}  # noqa: RUF012
    new_guide: "Callable[[], Guide] | None" = None

    def new_reply(self, vocabulary: Vocabulary, stops: Sequence[str]) -> ReplyText:
        if not self.syntax:
            return ReplyText(vocabulary, stops)
        parser = partial(self.syntax.read, self.start, self.tools)
        return ReplyText(vocabulary, stops, parser, self.syntax.controls, calls_may_follow=bool(self.tools))
