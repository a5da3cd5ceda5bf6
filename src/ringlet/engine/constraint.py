"""What the engine asks of a grammar."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """Follows one reply, token by token. Its methods never raise: that would cut everybody's step short."""

    def mask(self) -> NDArray[np.bool_] | None:
        """The ids that may come next, of which there is at least one; or None for all."""

    def accept(self, token: int) -> None: ...

    def roll_back(self, count: int) -> None:
        """Forgets the last tokens that it accepted."""
