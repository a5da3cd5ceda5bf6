"""DRY ("don't repeat yourself") penalizes each token that would lengthen a repetition."""

import math
from functools import lru_cache

import numpy as np

from ringlet.engine.sampling.candidates import Candidates
from ringlet.engine.sampling.samplers import Step

MAX_REPLAY = 256  # A repetition that is already longer at the first token counts as this long.
MAX_LOG = 88.7  # of the penalty's growth, which is about the largest fp32


class Dry:
    """Follows one reply, at the cost of one pass over the window for each token."""

    def __init__(self) -> None:
        self._read = 0  # tokens of the history
        self._window = np.zeros(0, np.int64)  # the newest token first
        self._repeats = np.zeros(0, np.int64)  # at i, how much of the ending also occurs i + 1 tokens earlier
        self._unbroken, self._text = 0, b""  # the tokens since the last sequence breaker, and the latest text

    def __call__(self, c: Candidates, step: Step) -> Candidates:
        p, breakers = step.params, _encoded(tuple(step.params.dry_sequence_breakers))
        self._follow(step, breakers)
        room = np.arange(len(self._window))[::-1]  # Both occurrences must lie in the window.
        lengths = np.minimum(self._repeats, room.clip(max=self._unbroken))
        found = np.flatnonzero(lengths[:-1] >= p.dry_allowed_length)
        found = found[np.argsort(-lengths[found])]
        tokens, longest = np.unique(self._window[found], return_index=True)
        present, at = c.find(tokens)
        growth = (lengths[found[longest[present]]] - p.dry_allowed_length) * math.log(p.dry_base)
        exempt = [any(map(step.token_bytes(token).__contains__, breakers)) for token in tokens[present]]
        c.logits[at] -= np.where(exempt, 0, p.dry_multiplier * np.exp(growth.clip(max=MAX_LOG))).clip(
            max=1e30
        )
        return c

    def _follow(self, step: Step, breakers: list[bytes]) -> None:
        history, size = step.history, step.params.dry_penalty_last_n
        size = len(history) if size < 0 else min(size, len(history))
        if not self._read:
            self._read = len(history) - min(size, MAX_REPLAY)
            self._window = np.array(history[len(history) - size : self._read][::-1], np.int64)
            self._repeats = np.zeros_like(self._window)
        for token in history[self._read :]:
            self._repeats = np.append((self._repeats + 1) * (self._window == token), 0)[:size]
            self._window = np.append(token, self._window)[:size]
            before, added = self._text[-max(map(len, breakers), default=1) :], step.token_bytes(token)
            self._text = before + added
            breaks = any(each in self._text[max(len(before) + 1 - len(each), 0) :] for each in breakers)
            self._unbroken = 0 if breaks else self._unbroken + 1
        self._read = len(history)


@lru_cache(16)
def _encoded(breakers: tuple[str, ...]) -> list[bytes]:
    return [each.encode(errors="replace") for each in breakers if each]
