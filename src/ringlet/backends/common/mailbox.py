"""The memory through which a GPU and the CPU's threads exchange a layer's rows, with no call between them."""

from typing import NamedTuple

import numpy as np

# These index the int64 flags, which lie in separate cache lines.
REQUESTED = 0  # The GPU sets it after writing the inputs, and the CPU clears it.
ANSWERED = 16  # The CPU sets it after writing the output, and the GPU clears it with its next request.
ABANDONED = 32  # Either side sets it to end every wait.
FLAGS = 48


class Mailbox(NamedTuple):
    """Arrays in host memory. One layer uses them at a time."""

    flags: np.ndarray
    inputs: tuple[np.ndarray, ...]  # the experts' input and the router's logits, each fp32 [rows, width]
    output: np.ndarray
