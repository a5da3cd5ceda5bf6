"""What the engine asks of a grammar, for structured output."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Grammar(Protocol):
    """Constrains one reply, token by token. Its methods must not raise, which would abort the whole step."""

    def mask(self) -> NDArray[np.bool_] | None:
        """Return the tokens that may come next, of which there is at least one, or None to allow all."""

    def accept(self, token: int) -> None: ...

    def roll_back(self, count: int) -> None:
        """Forget the last `count` accepted tokens."""
