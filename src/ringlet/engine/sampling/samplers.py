"""The samplers that keep no state. Each takes the candidates, and returns those that are left."""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import permutations
from random import Random
from typing import NamedTuple

import numpy as np

from ringlet.engine.core.params import SamplingParams
from ringlet.engine.sampling.candidates import Candidates, entropy

INFILL_CANDIDATES = 64  # Each pair of them is compared.
INFILL_FLOOR = 0.2


class Step(NamedTuple):
    """What a sampler may read to choose one token."""

    params: SamplingParams
    history: Sequence[int]  # the prompt and the reply
    random: Random
    token_bytes: Callable[[int], bytes]
    end_tokens: Collection[int]


Sampler = Callable[[Candidates, Step], Candidates]


def penalties(c: Candidates, step: Step) -> Candidates:
    p = step.params
    tokens, counts = np.unique(step.history[-max(p.repeat_last_n, 0) :], return_counts=True)
    present, at = c.find(tokens)
    scaled = np.where(c.logits[at] > 0, c.logits[at] / p.repeat_penalty, c.logits[at] * p.repeat_penalty)
    c.logits[at] = scaled - counts[present] * p.frequency_penalty - p.presence_penalty
    return c


def top_n_sigma(c: Candidates, step: Step) -> Candidates:
    return c.where(c.logits >= c.logits.max() - step.params.top_n_sigma * c.logits.std(dtype=np.float64))


def top_k(c: Candidates, step: Step) -> Candidates:
    return c.top(step.params.top_k)


def typical(c: Candidates, step: Step) -> Candidates:
    """Keep the tokens whose surprise is nearest to the entropy."""
    logprobs = c.logprobs()
    order = np.abs(logprobs + entropy(logprobs)).argsort()
    count = int(np.exp(logprobs[order]).cumsum().searchsorted(step.params.typical_p, "right")) + 1
    return c.where(np.sort(order[: max(count, step.params.min_keep)]))


def top_p(c: Candidates, step: Step) -> Candidates:
    count = int(np.exp(np.sort(c.logprobs())[::-1]).cumsum().searchsorted(step.params.top_p)) + 1
    return c.top(max(count, step.params.min_keep))


def min_p(c: Candidates, step: Step) -> Candidates:
    kept = c.where(c.logits >= c.logits.max() + math.log(step.params.min_p))
    return kept if kept.size >= step.params.min_keep else c.top(step.params.min_keep)


def xtc(c: Candidates, step: Step) -> Candidates:
    """Exclude the top choices: of the tokens that reach the threshold, only the least likely stays."""
    if step.random.random() >= step.params.xtc_probability:
        return c
    likely = np.flatnonzero(np.exp(c.logprobs()) >= step.params.xtc_threshold)
    dropped = likely[c.logits[likely].argsort()[1:]]
    return (
        c if c.size - len(dropped) < step.params.min_keep else c.where(np.delete(np.arange(c.size), dropped))
    )


def temperature(c: Candidates, step: Step) -> Candidates:
    """With a range, the temperature rises with the candidates' entropy."""
    p, value = step.params, step.params.temperature
    if p.dynatemp_range > 0 and c.size > 1:
        low, flatness = max(value - p.dynatemp_range, 0), min(entropy(c.logprobs()) / math.log(c.size), 1)
        value = low + (value + p.dynatemp_range - low) * flatness**p.dynatemp_exponent
    return at_temperature(c, value)


def at_temperature(c: Candidates, value: float) -> Candidates:
    if value < 1e-20:
        return c.where([int(c.logits.argmax())])
    return c._replace(logits=(c.logits.astype(np.float64) / value).clip(-1e100, 1e100))


def infill(c: Candidates, step: Step) -> Candidates:
    """End a completion where the model is unsure. A token counts together with those that it begins."""
    c = c.top(INFILL_CANDIDATES)
    c = c.where(np.sort(np.argsort(-c.logits)[:INFILL_CANDIDATES]))  # `top` may keep any number of ties.
    masses, ends = np.exp(c.logprobs()), np.isin(c.ids, list(step.end_tokens))
    if 3 * c.size * masses[ends].sum() > masses[~ends].sum():
        return c.where(ends)
    texts = {at: step.token_bytes(c.ids[at]) for at in np.argsort(-masses) if not ends[at]}
    for one, other in permutations(texts, 2):
        if masses[one] and masses[other] and texts[one] and texts[other].startswith(texts[one]):
            kept, merged = (other, one) if masses[other] > masses[one] else (one, other)
            masses[kept], masses[merged] = masses[kept] + masses[merged], 0
    if not (likely := (masses >= INFILL_FLOOR) & ~ends).any():
        return Candidates(np.array([min(step.end_tokens)]), np.zeros(1)) if step.end_tokens else c.top(1)
    return c.where(ends | (likely & (masses / masses[likely | ends].sum() >= 1 / (likely.sum() + 1))))


SAMPLERS: dict[str, Sampler] = {
    "penalties": penalties,
    "top_n_sigma": top_n_sigma,
    "top_k": top_k,
    "typ_p": typical,
    "top_p": top_p,
    "min_p": min_p,
    "xtc": xtc,
    "temperature": temperature,
    "infill": infill,
}
