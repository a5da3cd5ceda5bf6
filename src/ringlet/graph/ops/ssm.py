"""The ops that keep a recurrent state for each sequence."""

from abc import abstractmethod
from dataclasses import dataclass, field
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
    bias: np.ndarray | None = None  # [channels], added before SiLU

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, Type(self.taps.shape[1]))
        return inputs

    def state(self) -> StateSpec:
        """Describe a ring buffer of the latest inputs, which holds position `p` at `p % taps`."""
        return StateSpec(self.cache, (self.taps.shape,))

    def work(self, batch: BatchShape) -> Work:
        return Work(2 * len(batch.new) * self.state().entry_bytes)


@dataclass(frozen=True, eq=False)
class Recurrence(Op):
    """The base of the ops that keep a matrix for each head, and whose first input is usually convolved."""

    cache: str
    conv: CausalConv1d | None = field(default=None, kw_only=True)  # A pass fuses that convolution in.

    @property
    @abstractmethod
    def channels(self) -> int: ...

    @property
    @abstractmethod
    def state_shape(self) -> tuple[int, int, int]:
        """The shape of one sequence's state: `[heads, value, key]`."""

    @cached_property
    def fused_conv(self) -> CausalConv1d:
        """The kernels' convolution. With none fused it is the identity: one tap, which keeps no state."""
        return self.conv or CausalConv1d(self.cache, np.ones((1, self.channels), np.float32), silu=False)

    def state(self) -> StateSpec:
        """The buffers are the fused convolution's ring, if any, then the states."""
        rings = self.conv.state().shapes if self.conv else ()
        return StateSpec(self.cache, (*rings, self.state_shape))


@dataclass(frozen=True, eq=False)
class DeltaRule(Recurrence):
    """The gated delta rule. It takes q, k and v side by side, then alpha and beta before their gates.

    It scales q and k to unit length first. Value head `j` reads key head `j % key_heads` or, if
    `grouped`, `j // (value_heads / key_heads)`.
    """

    key_heads: int
    value_heads: int
    dim: int
    rate: np.ndarray  # log decay = rate * softplus(alpha + bias)
    bias: np.ndarray
    eps: float
    grouped: bool = False

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.dim

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.dim, self.dim

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, Type(self.channels), Type(self.value_heads), Type(self.value_heads))
        return (Type(self.value_heads * self.dim),)

    def work(self, batch: BatchShape) -> Work:
        """Count one read and write of each state, and three passes over it per token: k, the update, q."""
        states = 2 * len(batch.new) * self.state().entry_bytes
        return Work(states, 6 * batch.rows * self.value_heads * self.dim**2)


@dataclass(frozen=True, eq=False)
class SelectiveScan(Recurrence):
    """Mamba-2's scan. It takes x, B and C side by side, then the time step Δ before its softplus, then z.

    Head `j` reads the B and C of group `j // (heads / groups)`. With `Δ = softplus(Δ + bias)`, a token sets
    `S = exp(rate Δ) S + Δ x Bᵀ`, and gives `(S C + skip x) silu(z)`.
    """

    heads: int
    groups: int
    dim: int  # of a head of x
    state_dim: int  # of a group of B or C
    rate: np.ndarray  # These three have one number for each head.
    bias: np.ndarray
    skip: np.ndarray

    @property
    def width(self) -> int:
        return self.heads * self.dim

    @property
    def channels(self) -> int:
        return self.width + 2 * self.groups * self.state_dim

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.dim, self.state_dim

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, Type(self.channels), Type(self.heads), Type(self.width))
        return inputs[2:]

    def work(self, batch: BatchShape) -> Work:
        """Count one read and write of each state, and two passes over it per token: the update, and C."""
        states = 2 * len(batch.new) * self.state().entry_bytes
        return Work(states, 4 * batch.rows * self.width * self.state_dim)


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
