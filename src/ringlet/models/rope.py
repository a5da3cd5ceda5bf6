"""RoPE's frequencies, and the ways in which a model stretches them over a longer context."""

import math

import torch
from torch import Tensor


def frequencies(base: float, dims: int) -> Tensor:
    return 1 / base ** (torch.arange(0, dims, 2, dtype=torch.float32, device="cpu") / dims)


def yarn_slowing(base: float, dims: int, factor: float, original_context: int, whole_pairs: bool) -> Tensor:
    """Pairs that turn 32 times in the original context keep their speed; those that turn once lose it all.

    Most models round those two bounds outwards, to `whole_pairs`.
    """

    def pair_that_turns(times: int) -> float:
        return dims * math.log(original_context / (math.tau * times)) / (2 * math.log(base))

    low, high = max(pair_that_turns(32), 0), min(pair_that_turns(1), dims - 1)
    if whole_pairs:
        low, high = math.floor(low), math.ceil(high)
    pairs = torch.arange(dims // 2, dtype=torch.float32, device="cpu")
    slowed = ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1)
    return 1 - slowed + slowed / factor


def yarn_magnitude(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))
