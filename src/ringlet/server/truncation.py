"""Drops a chat's oldest turns until it fits, as Ollama's clients expect."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from ringlet.errors import ContextError
from ringlet.server.dialects.request import Json
from ringlet.server.errors import log
from ringlet.text import Prompt


def truncated(messages: list[Json], build: Callable[[list[Json]], Prompt], room: int) -> Prompt:
    """Cut only before a user's message. System messages and the last user's turn always stay."""

    def from_turn(start: int) -> Prompt:
        return build([*(each for each in messages[:start] if each["role"] == "system"), *messages[start:]])

    @cache
    def fitting(start: int) -> Prompt | None:
        with suppress(ContextError):
            return prompt if len((prompt := from_turn(start)).ids) <= room else None
        return None

    starts = [0, *[at for at, message in enumerate(messages) if message["role"] == "user"][1:]]
    if len(starts) == 1:
        return build(messages)
    if whole := fitting(0):
        return whole
    start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: bool(fitting(at)))]
    log.info("The chat is too long, so it is cut before message %d of %d.", start + 1, len(messages))
    return fitting(start) or from_turn(start)
