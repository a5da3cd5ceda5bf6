"""`Prompt`: token ids, plus what is needed to constrain and parse a reply to them."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ringlet.media.tiles import PromptMedia
from ringlet.text.detokenizer import IncrementalDetokenizer
from ringlet.text.grammar.schemas import Tools
from ringlet.text.parsers import ReplyParser, ReplyStart
from ringlet.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ringlet.text.grammar_matcher import Constraint


class Prompt(NamedTuple):
    """A tokenized prompt. Without a `parser`, the whole reply is plain text."""

    ids: Sequence[int]
    parser: ReplyParser | None = None
    start: ReplyStart = "answer"
    tools: Tools = {}  # noqa: RUF012
    constraint: "Constraint | None" = None
    end_tokens: frozenset[int] = frozenset()  # the template's, beyond the vocabulary's
    stops: tuple[str, ...] = ()  # the template's
    media: PromptMedia | None = None

    def new_detokenizer(self, vocabulary: Vocabulary, stops: Sequence[str]) -> IncrementalDetokenizer:
        stops = [*stops, *self.stops]
        if not self.parser:
            return IncrementalDetokenizer(vocabulary, stops)
        parse = partial(self.parser.parse, self.start, self.tools)
        return IncrementalDetokenizer(
            vocabulary, stops, parse, self.parser.controls, calls_may_follow=bool(self.tools)
        )
