"""Log-probabilities of tokens, from the model's own logits: before any mask, penalty or temperature."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

MOST_ALTERNATIVES = 20


class Score(NamedTuple):
    logprob: float
    likeliest: list[tuple[int, float]]  # ids with theirs, best first


def queue_scores(logprobs: Tensor, tokens: Tensor) -> Callable[[], list[Score]]:
    """Of `[rows, vocabulary]` and `[rows]`. Call the result only once the device has come this far."""
    best = logprobs.topk(min(MOST_ALTERNATIVES, logprobs.shape[1]))
    parts = logprobs.gather(1, tokens.long()[:, None]), best.indices, best.values
    arriving = [part.to("cpu", non_blocking=True) for part in parts]

    def read() -> list[Score]:
        rows = zip(*(part.tolist() for part in arriving), strict=True)
        return [Score(own, list(zip(ids, values, strict=True))) for (own,), ids, values in rows]

    return read
