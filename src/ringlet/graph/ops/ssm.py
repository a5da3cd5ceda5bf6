"""The ops that keep a recurrent state for each sequence."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ringlet.graph.ops.base import BatchShape, Op, Type, Work
from ringlet.graph.ops.state import StateSpec


@dataclass(frozen=True, eq=False)
class CausalConv1d(Op):
    """A depthwise convolution over each sequence's latest tokens, by default followed by SiLU."""

    cache: str
    taps: np.ndarray  # [taps, channels]; the last tap meets the current token
    silu: bool = True

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, Type(self.taps.shape[1]))
        return inputs

    def state(self) -> StateSpec:
        """Describe a ring buffer of the latest inputs, which holds position `p` at `p % taps`."""
        return StateSpec(self.cache, (self.taps.shape,))

    def work(self, batch: BatchShape) -> Work:
        return Work(2 * len(batch.new) * self.state().entry_bytes)


@dataclass(frozen=True, eq=False)
class DeltaRule(Op):
    """The gated delta rule. It takes q, k and v side by side, then alpha and beta before their gates.

    It scales q and k to unit length first. Value head `j` reads key head `j % key_heads` or, if
    `grouped`, `j // (value_heads / key_heads)`.
    """

    cache: str
    key_heads: int
    value_heads: int
    dim: int
    rate: np.ndarray  # log decay = rate * softplus(alpha + bias)
    bias: np.ndarray
    eps: float
    conv: CausalConv1d | None = None  # A pass fuses the convolution of q, k and v into this op.
    grouped: bool = False

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.dim

    @cached_property
    def fused_conv(self) -> CausalConv1d:
        """The kernels' convolution. With none fused it is the identity: one tap, which keeps no state."""
        return self.conv or CausalConv1d(self.cache, np.ones((1, self.channels), np.float32), silu=False)

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, Type(self.channels), Type(self.value_heads), Type(self.value_heads))
        return (Type(self.value_heads * self.dim),)

    def state(self) -> StateSpec:
        """The buffers are the fused convolution's ring, if any, then the states `[heads, value, key]`."""
        rings = self.conv.state().shapes if self.conv else ()
        return StateSpec(self.cache, (*rings, (self.value_heads, self.dim, self.dim)))

    def work(self, batch: BatchShape) -> Work:
        """Count one read and write of each state, and three passes over it per token: k, the update, q."""
        states = 2 * len(batch.new) * self.state().entry_bytes
        return Work(states, 6 * batch.rows * self.value_heads * self.dim**2)


@dataclass(frozen=True)
class Shift(Op):
    """Gives each token the row of the token before it. A sequence's first token gets zeros."""

    cache: str
    width: int

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, Type(self.width))
        return inputs

    def state(self) -> StateSpec:
        return StateSpec(self.cache, ((self.width,),))
