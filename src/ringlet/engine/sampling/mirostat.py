"""Mirostat, which cuts the candidates so that a reply's surprise stays near a target."""

import math

import numpy as np

from ringlet.engine.sampling.candidates import Candidates
from ringlet.engine.sampling.samplers import Step, at_temperature

ZIPF_TOKENS = 100  # the likeliest tokens, from which version 1 estimates Zipf's exponent


class Mirostat:
    """Draws one reply's tokens."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        # The most surprise to allow, in bits, by the history's length: a failed step draws a token again.
        self._mu: dict[int, float] = {}

    def draw(self, c: Candidates, step: Step, uniform: float) -> int:
        p, length = step.params, len(step.history)
        mu, c = self._mu.get(length, 2 * p.mirostat_tau), at_temperature(c, p.temperature)
        count = self._zipf_count(c, mu) if p.mirostat == 1 else (c.logprobs() >= -mu * math.log(2)).sum()
        c = c.top(max(int(count), 1))
        surprise = -c.logprobs()[chosen := c.draw(uniform)] / math.log(2)
        self._mu = {length: mu, length + 1: mu - p.mirostat_eta * (surprise - p.mirostat_tau)}
        return int(c.ids[chosen])

    def _zipf_count(self, c: Candidates, mu: float) -> float:
        ranked = np.sort(c.top(ZIPF_TOKENS).logits)[::-1][:ZIPF_TOKENS]
        rank_steps = np.diff(np.log(np.arange(1, len(ranked) + 1)))
        with np.errstate(all="ignore"):
            exponent = (rank_steps @ -np.diff(ranked)) / (rank_steps @ rank_steps)
            count = ((exponent - 1) * np.exp2(mu) / (1 - self._vocabulary ** (1 - exponent))) ** (
                1 / exponent
            )
        return float(min(np.nan_to_num(count), c.size))
