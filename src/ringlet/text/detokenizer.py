"""Detokenizes a reply as its tokens arrive, emitting only whole characters, and parses it into blocks."""

import codecs
from collections.abc import Callable, Collection, Sequence

from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Parsing, Scanner
from ringlet.text.vocabulary import Vocabulary

Parse = Callable[[Scanner, BlockWriter], Parsing[object]]


def _all_text(scanner: Scanner, out: BlockWriter) -> Parsing[object]:
    return scanner.until([], out.write)


class IncrementalDetokenizer:
    """Decodes one reply. Control tokens are dropped, except the `controls` that the parser needs."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        parse: Parse = _all_text,
        controls: Collection[str] = (),
        *,
        calls_may_follow: bool = False,
    ) -> None:
        self.writer = BlockWriter(stops, calls_may_follow=calls_may_follow)
        self._vocabulary, self._controls = vocabulary, controls
        self._stops = stops
        self._control_stop: str | None = None  # the stop string that named a control token of the reply
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scanner = Scanner()
        self._parsing = parse(self._scanner, self.writer)

    @property
    def stopped(self) -> bool:
        return (self.writer.stops.matched or self._control_stop) is not None

    def add(self, token: int) -> str:
        """Consume one token, and return the answer text that it makes final."""
        vocabulary, before = self._vocabulary, len(self.writer.answer)
        if self.stopped:
            return ""
        text = vocabulary.tokens[token]
        if vocabulary.is_control(token) and text:
            self._control_stop = next((stop for stop in self._stops if stop.lstrip().startswith(text)), None)
        if not self.stopped and (not vocabulary.is_control(token) or text in self._controls):
            self._scanner.text += self._utf8.decode(vocabulary.bytes_of(token))
            next(self._parsing, None)
        return "".join(self.writer.answer[before:])

    def finish(self) -> str:
        """End the reply, and return the text that was held back. An incomplete UTF-8 character is dropped."""
        before, self._scanner.ended = len(self.writer.answer), True
        next(self._parsing, None)
        self.writer.finish()
        self.writer.stops.matched = self.writer.stops.matched or self._control_stop
        return "".join(self.writer.answer[before:])
