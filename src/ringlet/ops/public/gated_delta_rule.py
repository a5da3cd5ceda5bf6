"""The gated delta rule, with the arguments of flash-linear-attention's `chunk_gated_delta_rule`."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ringlet.backends.common.arguments import DeltaProblem
from ringlet.backends.registry import library_of
from ringlet.errors import InputError
from ringlet.ops.public.checks import check_like, check_tensor
from ringlet.ops.public.no_gradient import raise_on_backward

EPS = 1e-6  # the epsilon of the L2 norm of q and k


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For each token: `S *= exp(g)`, then `S += beta * k (v - Sᵀ k)ᵀ`, and the output is `scale * Sᵀ q`.

    `q` and `k` are `[batch, tokens, key heads, key dim]`, `v` is `[batch, tokens, value heads, value dim]`,
    and `g` and `beta` are `[batch, tokens, value heads]`. Neighbouring value heads share a key head.
    States are `[sequences, value heads, key dim, value dim]`. With `cu_seqlens` the batch is 1, and
    sequence `i` is the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`.

    Returns the output, which is like `v`, and the final state in fp32 or None.
    """
    check_tensor("q", q, shape=["batch", "tokens", "key heads", "key dim"])
    batch, tokens, key_heads, key_dim = q.shape
    check_like("k", k, q)
    check_tensor("v", v, shape=[batch, tokens, "value heads", "value dim"], device=q.device)
    if key_heads == 0 or key_dim == 0:
        raise InputError(f"`q` must have heads, and each a width, but its shape is {list(q.shape)}.")
    if v.shape[2] % key_heads:
        raise InputError(f"`v` must have a multiple of the {key_heads} key heads, not {v.shape[2]}.")
    check_tensor("g", g, shape=v.shape[:3], device=q.device)
    check_tensor("beta", beta, shape=v.shape[:3], device=q.device)
    if cu_seqlens is not None:
        integers = torch.int32, torch.int64
        check_tensor("cu_seqlens", cu_seqlens, dtypes=integers, shape=["sequences + 1"], device=q.device)
        if batch != 1 or cu_seqlens.shape[0] == 0:
            raise InputError("`cu_seqlens` needs a batch of 1, and one more entry than there are sequences.")
    if initial_state is not None:
        check_tensor("initial_state", initial_state, shape=_state_shape(q, v, cu_seqlens), device=q.device)
    tensors = q, k, v, g, beta, initial_state, cu_seqlens
    out, state = _gated_delta_rule(*tensors, scale, use_qk_l2norm_in_kernel, output_final_state)
    return out, state if output_final_state else None


def _state_shape(q: Tensor, v: Tensor, bounds: Tensor | None) -> tuple[int, ...]:
    return q.shape[0] if bounds is None else bounds.shape[0] - 1, v.shape[2], q.shape[3], v.shape[3]


@torch.library.custom_op("ringlet::gated_delta_rule", mutates_args=())
def _gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, before: Tensor | None, bounds: Tensor | None,
    scale: float | None, normalize: bool, keep_state: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if bounds is not None and not bounds.is_cuda:  # Reading them from a GPU would wait for it.
        _check_bounds(bounds.tolist(), q.shape[1])
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    problem = DeltaProblem(q, k, v, g, beta, before, bounds, scale, EPS if normalize else None, keep_state)
    if v.numel() == 0 or problem.state_shape()[0] == 0:
        return problem.unpadded(v.new_zeros(v.shape), problem.starting_state())
    return library_of(q).gated_delta_rule(problem)


@_gated_delta_rule.register_fake
def _(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, before: Tensor | None, bounds: Tensor | None,
    *options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    *_, keep_state = options
    shape = _state_shape(q, v, bounds) if keep_state else (0,)
    return v.new_empty(v.shape), v.new_empty(shape, dtype=torch.float32)


raise_on_backward(_gated_delta_rule, "gated_delta_rule")


def _check_bounds(bounds: list[int], tokens: int) -> None:
    if any(start > stop for start, stop in pairwise([0, *bounds, tokens])):
        raise InputError(f"`cu_seqlens` must never fall, and must lie between 0 and the {tokens} tokens.")
