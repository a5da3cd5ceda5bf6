"""A layer's part of the KV cache, as the planes that `kv_cache.py` lays out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ringlet.backends.common.store import AnyContext
from ringlet.graph.ops.attention import Attention, LatentAttention
from ringlet.quant.arrays import Array, DType, bitcast
from ringlet.quant.cache_types import CacheType

VALUE_ROTATION = 64  # the Hadamard block for V; as in llama.cpp, only heads that it divides are rotated


class KVPool(NamedTuple):
    """One layer's keys, or its values."""

    kind: CacheType
    planes: Sequence[Array]  # [pages, heads, PAGE, width]
    block: int = 1  # the block size of the Hadamard transform that spreads outliers before rounding


def kv_pools(
    op: Attention | LatentAttention, context: AnyContext, view: Callable[[Array, DType], Array] = bitcast
) -> tuple[KVPool, KVPool]:
    """View the op's buffers as its keys and its values."""
    buffers = iter(context.caches[op.cache])

    def pool(kind: CacheType, dim: int, block: int) -> KVPool:
        planes = [view(next(buffers), dtype) for _, dtype in kind.planes(dim)]
        return KVPool(kind, planes, block if kind.bits and dim % VALUE_ROTATION == 0 else 1)

    (keys, values), (key_dim, value_dim) = op.cache_types, op.dims
    return pool(keys, key_dim, key_dim & -key_dim), pool(values, value_dim, VALUE_ROTATION)
