"""FlashAttention over dense tensors, whose keys and values may be quantized."""

import math
from typing import Any

import torch
from torch import Tensor

from ringlet.backends.common.context import torch_dtype
from ringlet.backends.common.kv_pools import KVPool
from ringlet.backends.common.rows import by_vectors
from ringlet.backends.common.scoring import Scoring
from ringlet.backends.registry import library_of
from ringlet.errors import InputError
from ringlet.ops.public.checks import FLOATS, check_device, check_shape, check_tensor
from ringlet.ops.public.no_gradient import raise_on_backward
from ringlet.ops.public.packed_tensor import ATTENDED_TYPES, PackedTensor
from ringlet.quant.cache_types import CACHE_TYPES

FLOAT_TYPES = {torch_dtype(kind.dtype): kind.name for kind in CACHE_TYPES.values() if kind.dtype}


def attention(
    q: Tensor,
    k: Tensor | PackedTensor,
    v: Tensor | PackedTensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return `softmax(scale * q @ k.T) @ v` over `[batch, heads, tokens, dim]`.

    `k` and `v` may have fewer heads than `q`. The last query is aligned with the last key, for `causal`,
    `window` and `alibi_slopes` alike; PyTorch's SDPA aligns the first ones. A boolean `mask` is true where a
    query attends, and a float one is added. A query that sees no key gives zeros.
    """
    check_tensor("q", q, shape=["batch", "heads", "queries", "dim"])
    batch, heads, queries, dim = q.shape
    k_type, *k_planes = _planes_of("k", k, q, [batch, "kv_heads", "keys", dim])
    v_type, *v_planes = _planes_of("v", v, q, k.shape)
    if k.shape[1] == 0 or heads % k.shape[1]:
        raise InputError(f"`k` has {k.shape[1]} heads, which must divide the {heads} of `q`.")
    if mask is not None:
        mask = _broadcast("mask", mask, (*FLOATS, torch.bool), q, (batch, heads, queries, k.shape[2]))
    if alibi_slopes is not None:
        alibi_slopes = _broadcast("alibi_slopes", alibi_slopes, FLOATS, q, (batch, heads))
    if sinks is not None:
        check_tensor("sinks", sinks, shape=[heads], device=q.device)
    if softcap is not None and not 0 < softcap < math.inf:
        raise InputError(f"`softcap` must be a positive number, not {softcap}.")
    if window is not None and (isinstance(window, float) or window < 1):
        raise InputError(f"`window` must be a positive whole number of keys, not {window}.")
    scoring = scale, causal, mask, alibi_slopes, softcap, window, sinks
    return _attention(q, *k_planes, k_type, *v_planes, v_type, *scoring)


def _planes_of(name: str, x: Tensor | PackedTensor, q: Tensor, shape: Any) -> tuple[str, Any, Any]:
    """Return the name of the cache type of `x`, its floats or codes, and its scales."""
    if not isinstance(x, PackedTensor):
        check_tensor(name, x, dtypes=[q.dtype], shape=shape, device=q.device)
        return FLOAT_TYPES[x.dtype], x, None
    check_shape(name, x.shape, shape)
    check_device(name, x.device, q.device)
    if x.type.name not in ATTENDED_TYPES or x.rotation is not None:
        raise InputError(f"`{name}` must be a tensor, or quantized as q8_0 or q4_0 with no rotation.")
    return ATTENDED_TYPES[x.type.name].name, x.planes[0], x.planes[-1]


def _broadcast(name: str, x: Tensor, dtypes: Any, q: Tensor, shape: tuple[int, ...]) -> Tensor:
    check_tensor(name, x, dtypes=dtypes, device=q.device)
    sizes = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.ndim > len(shape) or any(size != 1 and size != wanted for size, wanted in sizes):
        raise InputError(f"`{name}` must broadcast to the shape {list(shape)}, not be {list(x.shape)}.")
    return x.expand(shape)


@torch.library.custom_op("ringlet::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    k_scales: Tensor | None,
    k_type: str,
    v: Tensor,
    v_scales: Tensor | None,
    v_type: str,
    scale: float | None,
    causal: bool,
    mask: Tensor | None,
    slopes: Tensor | None,
    softcap: float | None,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    if q.numel() == 0 or k.numel() == 0:
        return q.new_zeros(q.shape)
    dim = q.shape[3]
    slopes, sinks = (x if x is None else x.float().contiguous() for x in (slopes, sinks))
    window = window and min(window, q.shape[2] + k.shape[2])
    scoring = Scoring(dim**-0.5 if scale is None else scale, causal, mask, slopes, softcap, window, sinks)
    keys, values = (
        KVPool(CACHE_TYPES[name], [by_vectors(x)] if scales is None else [x, scales])
        for x, scales, name in ((k, k_scales, k_type), (v, v_scales, v_type))
    )
    return library_of(q).attention(q, keys, values, scoring)


@_attention.register_fake
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


raise_on_backward(_attention, "attention")
