"""A reply as its tokens arrive: whole characters only, sorted into blocks by a parser."""

import codecs
from collections.abc import Callable, Collection, Sequence

from ringlet.text.blocks import Transcript
from ringlet.text.scanner import Reading, Scanner
from ringlet.text.vocabulary import Vocabulary

Parser = Callable[[Scanner, Transcript], Reading[object]]


def _all_text(scanner: Scanner, out: Transcript) -> Reading[object]:
    return scanner.until([], out.write)


class ReplyText:
    """Control tokens are dropped, but for the `controls` that the parser reads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        parser: Parser = _all_text,
        controls: Collection[str] = (),
        *,
        calls_may_follow: bool = False,
    ) -> None:
        self.transcript = Transcript(stops, calls_may_follow=calls_may_follow)
        self._vocabulary, self._controls = vocabulary, controls
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scanner = Scanner()
        self._parsing = parser(self._scanner, self.transcript)

    @property
    def stopped(self) -> bool:
        return self.transcript.stops.met is not None

    def add(self, token: int) -> str:
        """The part of the answer that this token makes final."""
        vocabulary, before = self._vocabulary, len(self.transcript.answer)
        if not self.stopped and (
            not vocabulary.is_control(token) or vocabulary.tokens[token] in self._controls
        ):
            self._scanner.text += self._utf8.decode(vocabulary.bytes_of(token))
            next(self._parsing, None)
        return "".join(self.transcript.answer[before:])

    def finish(self) -> str:
        """What was held back, now that no token follows. A character cut short is dropped."""
        before, self._scanner.ended = len(self.transcript.answer), True
        next(self._parsing, None)
        self.transcript.finish()
        return "".join(self.transcript.answer[before:])
