"""Logprobs, from the model's own logits: before any bias, mask, penalty or temperature."""

from collections.abc import Callable
from typing import NamedTuple

from ringlet.backends.base import Buffer, BufferOps

MAX_LOGPROBS = 20


class Logprob(NamedTuple):
    logprob: float
    top_logprobs: list[tuple[int, float]]  # the likeliest tokens with their logprobs, best first


def queue_logprobs(backend: BufferOps, logits: Buffer, tokens: Buffer) -> Callable[[], list[Logprob]]:
    """Queue the logprob of each row's token. Calling the result waits for them."""
    downloads = [backend.download(part) for part in backend.logprobs(logits, tokens, MAX_LOGPROBS)]

    def read() -> list[Logprob]:
        rows = zip(*(download().tolist() for download in downloads), strict=True)
        return [Logprob(own, list(zip(ids, values, strict=True))) for own, ids, values in rows]

    return read
