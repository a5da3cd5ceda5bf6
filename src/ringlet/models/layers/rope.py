"""RoPE's frequencies, and the ways in which a model stretches them over a longer context."""

import math
from collections.abc import Sequence

import numpy as np

YARN_TURNS = {"beta_fast": 32.0, "beta_slow": 1.0}  # These are the usual ends of YaRN's ramp.


def inverse_frequencies(base: float, dims: int) -> np.ndarray:
    """Return RoPE's frequencies, rounding each step to fp32 as `transformers` does, on any machine."""
    exponents = np.arange(0, dims, 2, dtype=np.float32) / dims
    return np.reciprocal(np.power(np.float32(base), exponents, dtype=np.float64).astype(np.float32))


def mrope_axes(pairs: int, sections: np.ndarray, interleaved: bool) -> np.ndarray:
    """Return the axis by which M-RoPE turns each pair. `sections` counts those of time, row and column."""
    pair = np.arange(pairs, dtype=np.int32)
    if interleaved:
        return np.where(pair < 3 * sections[pair % 3], pair % 3, 0)
    return np.searchsorted(sections[:2].cumsum(), pair, side="right").astype(np.int32)


def yarn_scaling(
    base: float, dims: int, factor: float, original_context: int, turns: Sequence[float], whole_pairs: bool
) -> np.ndarray:
    """Return YaRN's factor on each pair's frequency, which ramps from 1 down to `1 / factor`.

    Its ends are the pairs that make `turns` in the original context. `whole_pairs` rounds them outwards.
    """

    def pair_that_turns(times: float) -> float:
        return dims * math.log(original_context / (math.tau * times)) / (2 * math.log(base))

    low, high = max(pair_that_turns(turns[0]), 0), min(pair_that_turns(turns[1]), dims - 1)
    if whole_pairs:
        low, high = math.floor(low), math.ceil(high)
    pairs = np.arange(dims // 2, dtype=np.float32)
    slowed = ((pairs - low) / max(high - low, 1e-3)).clip(0, 1)
    return np.asarray(1 - slowed + slowed / factor)


def yarn_magnitude(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))
