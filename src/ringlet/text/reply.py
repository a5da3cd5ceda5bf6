"""A reply's text as its tokens arrive: whole characters only, and no part of a stop string."""

import codecs
from collections.abc import Sequence

from ringlet.text.vocabulary import Vocabulary


class ReplyText:
    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str] = ()) -> None:
        self.stop: str | None = None  # the stop string that was met
        self._vocabulary = vocabulary
        self._stops = stops
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # text that may yet turn out to begin a stop string

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def add(self, token: int) -> str:
        """The text that this token makes final."""
        if self.stopped or self._vocabulary.is_control(token):
            return ""
        text = self._held + self._utf8.decode(self._vocabulary.bytes_of(token))
        if found := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            (start, self.stop), self._held = min(found), ""
            return text[:start]
        final = self._start_of_possible_stop(text)
        self._held = text[final:]
        return text[:final]

    def finish(self) -> str:
        """What was held back, now that no token follows. A character cut short is dropped."""
        held, self._held = self._held, ""
        return held

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
