"""Cuts streamed text at the first stop string, without ever emitting part of one."""

from collections.abc import Sequence

from ringlet.text.parsers.scanner import start_of_possible


class StopChecker:
    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._held = ""  # text that may be the start of a stop string

    def add(self, text: str) -> str:
        """Append `text`, and return the part that is now safe to emit."""
        if self.matched:
            return ""
        text = self._held + text
        if found := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            (start, self.matched), self._held = min(found), ""
            return text[:start]
        final = start_of_possible(self._stops, text)
        self._held = text[final:]
        return text[:final]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
