"""Rotary position embedding (RoPE), and attention over the paged KV cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ringlet.graph.ops.base import BatchShape, Op, Type, Work
from ringlet.graph.ops.norm import RMSNormWeight
from ringlet.graph.ops.state import PAGE, StateSpec
from ringlet.quant import DType
from ringlet.quant.cache_types import CACHE_TYPES, CacheType


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """Rotates `len(frequencies)` pairs in each head of `dim` columns by the token's position."""

    dim: int
    frequencies: np.ndarray
    adjacent: bool  # Pair i is columns (2i, 2i + 1), or else (i, i + pairs) as in GPT-NeoX.
    magnitude: float = 1.0  # This factor multiplies the cosines and sines.
    axes: np.ndarray | None = None  # M-RoPE: pair i turns by entry `axes[i]` of the token's coordinates.

    @cached_property
    def column_axes(self) -> np.ndarray | None:
        """The axis of each column that turns."""
        if self.axes is None:
            return None
        return self.axes.repeat(2) if self.adjacent else np.tile(self.axes, 2)

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, Type(-(-inputs[0].width // self.dim) * self.dim))
        return inputs


class QueryScale(NamedTuple):
    """Multiplies a query by `1 + rate * ln(1 + position // period)`, as Llama 4 and Ministral 3 do."""

    rate: float
    period: int


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Appends k and v to the KV cache, then attends. Head `h` reads KV head `h // (heads / kv_heads)`.

    Given only q it appends nothing, and reads the cache that an earlier op of the step has written.
    With `listed`, a fourth input has the cache's slots of the only keys that a query sees, then -1.
    Unless it is `causal`, a step must hold each of its sequences whole, and a window reaches both ways.
    If it is `ranged`, a query sees the keys of its row in `Batch.key_ranges`, and a window bounds only the
    earlier ones. The ranges lie within the step's keys, and neither end ever falls along a sequence.
    Graph passes, not models, set the fields from `key_type` on. The last three are a fused prologue, which
    applies the biases, then the norms, then RoPE.
    """

    cache: str
    heads: int
    kv_heads: int
    dim: int
    scale: float | None = None  # the factor on the scores; None stands for `dim ** -0.5`
    window: int | None = None  # A query sees this many keys, its own included.
    sinks: np.ndarray | None = None  # [heads]: attention sinks, each a score that has no value
    query_scale: QueryScale | None = None
    listed: int = 0  # the width of an `Indexer`'s output
    causal: bool = True
    ranged: bool = False
    key_type: str | None = None
    value_type: str | None = None
    biases: tuple[np.ndarray | None, ...] = (None, None, None)  # for q, k and v
    norms: tuple[RMSNormWeight | None, ...] = (None, None, None)
    rope: Rope | None = None

    @property
    def cache_types(self) -> tuple[CacheType, CacheType]:
        return CACHE_TYPES[self.key_type or "f16"], CACHE_TYPES[self.value_type or "f16"]

    @property
    def dims(self) -> tuple[int, int]:
        """The sizes of a cached key and of a cached value."""
        return self.dim, self.dim

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        counts = [self.heads] + [self.kv_heads] * (2 if len(inputs) > 1 else 0)
        self.expect(
            inputs, *(Type(heads * self.dim) for heads in counts), *[Type(self.listed)] * bool(self.listed)
        )
        return inputs[:1]

    @cached_property
    def fused_rope(self) -> Rope:
        """The prologue's RoPE. If none is fused it is the identity: one pair with a frequency of zero."""
        return self.rope or Rope(self.dim, np.zeros(1, np.float32), adjacent=True)

    def state(self) -> StateSpec:
        """Describe the KV cache: the planes of the keys, then of the values, with widths in fp16 elements."""
        window = self.window if self.window and self.causal else 0
        return _paged(self.cache, self.kv_heads, self.cache_types, self.dims, window)

    def work(self, batch: BatchShape) -> Work:
        window, lengths = self.window or self.listed or math.inf, list(zip(*batch, strict=True))
        cached = sum(min(computed, window - 1) + new for computed, new in lengths)
        pairs = sum(min(computed + 1 + row, window) for computed, new in lengths for row in range(new))
        if not self.causal:
            pairs = 2 * pairs - batch.rows
        return Work(cached * self.state().entry_bytes / PAGE, 4 * pairs * self.heads * self.dim)


@dataclass(frozen=True, eq=False)
class LatentAttention(Op):
    """Multi-head latent attention (MLA), with the up projections absorbed. All heads share one cache.

    The inputs are each head's query for the key, its query for the latent, then the key and the latent. The
    first query and the key take `rope`, and the latent takes `norm`. A score is the sum of both products, and
    the latent also serves as the value. So the cache keeps the key in `key_type`, and it in `value_type`.
    """

    cache: str
    heads: int
    rope: Rope
    norm: RMSNormWeight
    scale: float
    key_type: str | None = None
    value_type: str | None = None

    @property
    def cache_types(self) -> tuple[CacheType, CacheType]:
        return CACHE_TYPES[self.key_type or "f16"], CACHE_TYPES[self.value_type or "f16"]

    @property
    def dims(self) -> tuple[int, int]:
        return self.rope.dim, self.norm.width

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, *(Type(heads * dim) for heads in (self.heads, 1) for dim in self.dims))
        return inputs[1:2]

    def state(self) -> StateSpec:
        return _paged(self.cache, 1, self.cache_types, self.dims)

    def work(self, batch: BatchShape) -> Work:
        (key, latent), lengths = self.dims, list(zip(*batch, strict=True))
        pairs = sum(computed * new + new * (new + 1) // 2 for computed, new in lengths)
        cached = sum(map(sum, lengths)) * self.state().entry_bytes / PAGE
        return Work(cached, 2 * pairs * self.heads * (key + 2 * latent))


def _paged(
    name: str, heads: int, kinds: Sequence[CacheType], dims: Sequence[int], window: int = 0
) -> StateSpec:
    planes = [plane for kind, dim in zip(kinds, dims, strict=True) for plane in kind.planes(dim)]
    shapes = tuple((heads, PAGE, width * dtype.itemsize // 2) for width, dtype in planes)
    return StateSpec(name, shapes, DType.F16, paged=True, window=window)
