"""The gated delta rule, with the arguments of flash-linear-attention's `chunk_gated_delta_rule`."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.device import Device
from ringlet.errors import InputError
from ringlet.ops.delta.reference import delta_rule, unit_length
from ringlet.ops.public.checks import check_like, check_tensor
from ringlet.ops.public.launching import as_rows, device_for, kernel_serves, run
from ringlet.ops.public.no_gradient import raise_on_backward

EPS = 1e-6  # under the root of a head's squared length
SMALLEST_DIM, LARGEST_DIM = 16, 256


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
    out, state = _gated_delta_rule(
        q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, output_final_state
    )
    return out, state if output_final_state else None


def _state_shape(q: Tensor, v: Tensor, bounds: Tensor | None) -> tuple[int, ...]:
    return q.shape[0] if bounds is None else bounds.shape[0] - 1, v.shape[2], q.shape[3], v.shape[3]


@torch.library.custom_op("ringlet::gated_delta_rule", mutates_args=())
def _gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, before: Tensor | None, bounds: Tensor | None,
    scale: float | None, normalize: bool, keep_state: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    device, scale = device_for(q), q.shape[3] ** -0.5 if scale is None else float(scale)
    if bounds is not None and not device.is_gpu:
        _check_bounds(bounds.tolist(), q.shape[1])
    arguments = q, k, v, g, beta, before, bounds, scale, normalize
    # Without matrix cores a chunk's q and k wait in shared memory as fp32, and heads of 128 fill it.
    largest = LARGEST_DIM if device.target.matrix_instruction else LARGEST_DIM // 2
    fits, limit = max(q.shape[3], v.shape[3]) <= largest, f"the delta rule's heads end at {largest}"
    shape = _state_shape(q, v, bounds)
    if v.numel() == 0 or shape[0] == 0:
        out, after = v.new_zeros(v.shape), _starting_state(q, before, shape)
    elif kernel_serves(device, fits, limit):
        return (_in_chunks if device.kernels == "triton" else _in_strips)(device, *arguments, keep_state)
    else:
        out, after = _token_by_token(*arguments)
    return out, after if keep_state else after.new_empty(0)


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


def _row_bounds(q: Tensor, bounds: Tensor | None) -> Tensor:
    """Checking a GPU's bounds would wait for it. Clamped, they at least stay inside the tensors."""
    batch, tokens = q.shape[:2]
    if bounds is None:
        return torch.arange(0, batch * tokens + 1, tokens, dtype=torch.int32, device=q.device)
    return bounds.clamp(0, tokens).int()


def _starting_state(q: Tensor, before: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    state = q.new_zeros(shape, dtype=torch.float32)
    return state if before is None else state.copy_(before)


def _token_by_token(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, before: Tensor | None, bounds: Tensor | None,
    scale: float, normalize: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, states = v.new_zeros(v.shape), _starting_state(q, before, _state_shape(q, v, bounds))
    edges = _row_bounds(q, bounds).tolist()
    q, k, v, g, beta = (x.flatten(0, 1).float() for x in (q, k, v, g, beta))
    if normalize:
        q, k = unit_length(q, EPS), unit_length(k, EPS)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q * scale, k))
    for state, (start, stop) in zip(states.mT, pairwise(edges), strict=True):
        at = slice(start, stop)
        with torch.autocast(q.device.type, enabled=False):
            out.flatten(0, 1)[at], state[:] = delta_rule(q[at], k[at], v[at], g[at], beta[at], state)
    return out, states


def _in_chunks(
    device: Device, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, before: Tensor | None,
    bounds: Tensor | None, scale: float, normalize: bool, keep_state: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    from ringlet.ops.delta import sequences

    key_dim, value_dim = q.shape[3], v.shape[3]
    q, k, v = map(_padded, (q, k, v))
    shape = _state_shape(q, v, bounds)
    if before is not None:
        before = _padded(_padded(before.float()).mT).mT.contiguous()
    out = v.new_empty(v.shape) if bounds is None else v.new_zeros(v.shape)  # a token may be in no sequence
    after = v.new_empty(shape if keep_state else (0,), dtype=torch.float32)
    bounds = _row_bounds(q, bounds)
    q, k, v = (as_rows(x.flatten(2)).unflatten(1, x.shape[2:]) for x in (q, k, v))
    launches = sequences.bind(
        device, q, k, v, g.contiguous(), beta.contiguous(), out,
        before=before, after=after if keep_state else None, bounds=bounds,
        scale=scale, eps=EPS if normalize else None,
    )  # fmt: skip
    run(device, launches)
    after = after[..., :key_dim, :value_dim].contiguous() if keep_state else after
    return out[..., :value_dim].contiguous(), after


def _in_strips(
    device: Device, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, before: Tensor | None,
    bounds: Tensor | None, scale: float, normalize: bool, keep_state: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    from ringlet.ops.delta import cpu

    like, key_dim, edges = v, q.shape[3], _row_bounds(q, bounds)
    states = _padded(_padded(_starting_state(q, before, _state_shape(q, v, bounds))).mT).mT.contiguous()
    q, k, v, g, beta = (x.flatten(0, 1).float().contiguous() for x in (*map(_padded, (q, k, v)), g, beta))
    if normalize:
        q, k = unit_length(q, EPS), unit_length(k, EPS)
    out = torch.zeros_like(v)
    run(device, cpu.bind_sequences(device, q, k, v, g, beta, out, states, edges, scale))
    after = states[..., :key_dim, : like.shape[3]].contiguous() if keep_state else states.new_empty(0)
    return out[..., : like.shape[3]].reshape(like.shape).to(like.dtype).contiguous(), after


def _padded(x: Tensor) -> Tensor:
    """The kernels' heads are powers of two. Zeros added to a head change nothing."""
    spare = max(1 << (x.shape[-1] - 1).bit_length(), SMALLEST_DIM) - x.shape[-1]
    return pad(x, (0, spare)) if spare else x
