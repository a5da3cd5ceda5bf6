"""What the engine asks of a grammar, for structured output."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Grammar(Protocol):
    """Constrains one reply, and computes each mask beside the step. A raise would abort the whole step."""

    mask_seconds: float  # the CPU time that the last mask took

    def ready(self, seconds: float) -> bool:
        """Wait up to `seconds` for the next mask, and return whether it has come."""

    def mask(self) -> NDArray[np.bool_] | None:
        """Return the tokens that may come next, of which there is at least one, or None to allow all."""

    def accept(self, token: int) -> None:
        """Take the sampled token, and start on the next mask."""
