"""The parameters of each kind of request."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from ringlet.engine.core.sampler_names import DEFAULT_ORDER, LETTERS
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
    "typical_p": (Real, 0, 1e6),
    "top_n_sigma": (Real, -1e6, 1e6),
    "xtc_probability": (Real, 0, 1),
    "xtc_threshold": (Real, 0, 1),
    "dynatemp_range": (Real, 0, 1e6),
    "dynatemp_exponent": (Real, 0, 1e6),
    "dry_multiplier": (Real, 0, 1e6),
    "dry_base": (Real, 0, 1e6),
    "dry_allowed_length": (Integral, 0, 2**31 - 1),
    "dry_penalty_last_n": (Integral, -1, 2**31 - 1),
    "mirostat": (Integral, 0, 2),
    "mirostat_tau": (Real, 0, 1e6),
    "mirostat_eta": (Real, 0, 1e6),
    "min_keep": (Integral, 0, 2**31 - 1),
}
MAX_BREAKERS, MAX_BREAKER_LENGTH, MAX_SAMPLERS = 256, 256, 16
DEVICE_SAMPLERS = "penalties", "top_k", "top_p", "min_p", "temperature"  # what the `Sample` op does, in order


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
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64  # -1 for all
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    mirostat: int = 0  # Version 1 or 2 replaces all samplers but a plain temperature.
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    min_keep: int = 0  # the fewest tokens that typical, top-p, min-p and XTC may leave
    samplers: Sequence[str] = DEFAULT_ORDER  # One that is left out does not run.

    def __post_init__(self) -> None:
        for name, (kind, low, high) in LIMITS.items():
            value = getattr(self, name)
            if not (isinstance(value, kind) and low <= getattr(self, name) <= high):
                noun = "a whole number" if kind is Integral else "a number"
                raise InputError(f"{name} cannot be {value!r}; give {noun} from {low:,.0f} to {high:,.0f}.")
        if not isinstance(self.seed, Integral | None):
            raise InputError(f"seed cannot be {self.seed!r}; give a whole number.")
        biases: Any = self.logit_bias.values() if isinstance(self.logit_bias, Mapping) else [None]
        real = all(issubclass(kind, Real) for kind in set(map(type, biases)))  # A long list is checked in C.
        if not (real and all(map(partial(operator.ge, MAX_BIAS), map(abs, biases)))):
            raise InputError(f"logit_bias must map token ids to numbers within ±{MAX_BIAS:,.0f}.")
        if not _are_texts(self.dry_sequence_breakers, MAX_BREAKERS, MAX_BREAKER_LENGTH):
            limits = f"{MAX_BREAKERS} strings, of {MAX_BREAKER_LENGTH} characters each"
            raise InputError(f"dry_sequence_breakers must be a list of at most {limits}.")
        if not (_are_texts(self.samplers, MAX_SAMPLERS, 99) and set(self.samplers) <= LETTERS.keys()):
            raise InputError(f"samplers must list at most {MAX_SAMPLERS} of {', '.join(LETTERS)}.")

    @property
    def penalizes(self) -> bool:
        penalties = self.repeat_penalty - 1, self.presence_penalty, self.frequency_penalty
        return self.repeat_last_n != 0 and any(penalties)

    def active_samplers(self, order: Sequence[str] | None = None) -> list[str]:
        """Return those of `order`, by default `samplers`, that these values switch on."""
        is_on = {
            "penalties": self.penalizes,
            "dry": self.dry_multiplier > 0 and self.dry_base >= 1 and self.dry_penalty_last_n != 0,
            "top_n_sigma": self.top_n_sigma > 0,
            "top_k": self.top_k > 0,
            "typ_p": self.typical_p < 1,
            "top_p": self.top_p < 1,
            "min_p": self.min_p > 0,
            "xtc": self.xtc_probability > 0 and self.xtc_threshold <= 0.5,
            "temperature": self.temperature != 1 or self.dynatemp_range > 0,
            "infill": True,
        }
        return [name for name in (self.samplers if order is None else order) if is_on[name]]

    @property
    def runs_on_device(self) -> bool:
        """Whether the `Sample` op does all that these values ask for."""
        is_plain = not (self.mirostat or self.dynatemp_range or self.min_keep > 1)
        return is_plain and self.active_samplers() == self.active_samplers(DEVICE_SAMPLERS)


def _are_texts(values: object, count: int, length: int) -> bool:
    if not (isinstance(values, list | tuple) and len(values) <= count):
        return False
    return all(isinstance(value, str) and len(value) <= length for value in values)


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
    lora_scales: tuple[float, ...] = ()  # one for each adapter; with none, each adapter has its own
