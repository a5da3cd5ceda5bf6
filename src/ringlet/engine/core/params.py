"""The parameters of each kind of request."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from ringlet.errors import InputError

MAX_BIAS = 1e6  # It is finite, so that a token is left to sample when a grammar allows only banned ones.
LIMITS: dict[str, tuple[type, float, float]] = {
    "temperature": (Real, 0, 1e6),
    "top_k": (Integral, -1, 2**31 - 1),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repeat_penalty": (Real, 1e-6, 1e6),
    "presence_penalty": (Real, -1e6, 1e6),
    "frequency_penalty": (Real, -1e6, 1e6),
    "repeat_last_n": (Integral, -1, 2**31 - 1),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How a reply's tokens are sampled. The defaults are llama.cpp's."""

    temperature: float = 0.8  # 0 takes the likeliest token
    top_k: int = 40  # 0 or -1 keeps all
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int = 64  # tokens that the penalties look back on, the prompt's too; -1 for all
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # by id; added before the penalties

    def __post_init__(self) -> None:
        for name, (kind, low, high) in LIMITS.items():
            value = getattr(self, name)
            if not (isinstance(value, kind) and low <= getattr(self, name) <= high):
                noun = "a whole number" if kind is Integral else "a number"
                raise InputError(f"{name} cannot be {value!r}; give {noun} from {low:,} to {high:,.0f}.")
        if not isinstance(self.seed, Integral | None):
            raise InputError(f"seed cannot be {self.seed!r}; give a whole number.")
        biases: Any = self.logit_bias.values() if isinstance(self.logit_bias, Mapping) else [None]
        real = all(issubclass(kind, Real) for kind in set(map(type, biases)))  # A long list is checked in C.
        if not (real and all(map(partial(operator.ge, MAX_BIAS), map(abs, biases)))):
            raise InputError(f"logit_bias must map token ids to numbers within ±{MAX_BIAS:,.0f}.")

    @property
    def penalizes(self) -> bool:
        penalties = self.repeat_penalty - 1, self.presence_penalty, self.frequency_penalty
        return self.repeat_last_n != 0 and any(penalties)


@dataclass(frozen=True)
class LogitsParams:
    """Asks for the logits after each prompt token from `first` on, and samples nothing.

    The request keeps them all, unless `consume` takes each next run of rows, from inside a step.
    """

    first: int = 0
    consume: Callable[[np.ndarray], object] | None = None


@dataclass(frozen=True)
class PoolingParams:
    """Asks for one row for the whole prompt, an embedding or a classifier's logits, and samples nothing."""

    second_segment: int = 0  # the position at which a pair's second text starts; 0 for a single text
