"""A sequence as the KV cache sees it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ringlet.media.tiles import PromptMedia


class SequenceState:
    def __init__(self, prompt: Sequence[int], boundaries: Sequence[int] | None) -> None:
        self.token_ids = list(prompt)  # the prompt, then the reply so far
        self.boundaries = boundaries  # where the prompt's messages end; None bypasses the prefix cache
        self.media: PromptMedia | None = None
        self.end_token: list[int] = []  # This is not in the reply, but a device that runs ahead reads it.
        self.lora_scales: tuple[float, ...] = ()  # Only sequences with equal scales share cached pages.
        self.num_pending_tokens = 0  # sampled on the device, and not yet read by the host
        self.num_computed_tokens = 0  # tokens already in the KV cache and the recurrent state
        self.checkpoints: list[int] = []  # lengths at which the prefill saves a prefix, the last first
        self.slot = -1
        self.pages: list[int] = []
        self.reserved_pages = 0  # further pages, which the sequence takes as its prefill reaches them

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_pending_tokens

    def cache_keys(self, token_ids: Sequence[int]) -> NDArray[np.int32]:
        """Return the prefix cache's key for this sequence's first tokens. A picture's tokens are negative."""
        keys = np.array(token_ids, np.int32)
        if self.media:
            self.media.stamp(keys)
        return keys
