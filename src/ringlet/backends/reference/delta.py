"""The ops with a recurrent state: the causal convolution, the gated delta rule and the shift."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ringlet.backends.base import Batch
from ringlet.backends.common.context import Context, as_tensor
from ringlet.backends.reference.lowering import computes
from ringlet.graph.ops.ssm import CausalConv1d, DeltaRule, Shift


def convolve(op: CausalConv1d, x: Tensor, rings: Tensor, batch: Batch) -> Tensor:
    n, out = len(op.taps), torch.zeros_like(x)
    for rows, seq in batch.seqs:
        past, ring = seq.num_computed_tokens, rings[seq.read_slot]
        earlier = torch.arange(past - n + 1, past, device=x.device)
        inputs = torch.cat([torch.where(earlier[:, None] >= 0, ring[earlier % n], 0), x[rows]])
        sums = (inputs.unfold(0, n, 1) * as_tensor(op.taps).T.to(x)).sum(-1)
        sums = sums if op.bias is None else sums + as_tensor(op.bias).to(x)
        out[rows] = silu(sums) if op.silu else sums
        rings[seq.write_slot] = inputs[-n:].roll((past + len(seq.tokens)) % n, 0)
    return out


def unit_length(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the recurrence token by token, over `[tokens, heads, dim]` and gates `[tokens, heads]`."""
    out = torch.empty_like(v)
    for t in range(len(v)):
        state = state * g[t, :, None, None].exp()
        error = v[t, :, :, None] - state @ k[t, :, :, None]
        state = state + beta[t, :, None, None] * error * k[t, :, None, :]
        out[t] = (state @ q[t, :, :, None])[..., 0]
    return out, state


@computes(CausalConv1d)
def _(op: CausalConv1d, context: Context, x: Tensor) -> list[Tensor]:
    return [convolve(op, x, context.caches[op.cache][0], context.batch)]


@computes(DeltaRule)
def _(op: DeltaRule, context: Context, qkv: Tensor, alpha: Tensor, beta: Tensor) -> list[Tensor]:
    *rings, states = context.caches[op.cache]
    qkv = convolve(op.conv, qkv, rings[0], context.batch) if op.conv else qkv
    decay = as_tensor(op.rate).to(alpha) * softplus(alpha + as_tensor(op.bias).to(alpha))
    out = qkv.new_zeros(len(qkv), op.value_heads * op.dim)
    heads = torch.arange(op.value_heads)
    key_heads = heads // (op.value_heads // op.key_heads) if op.grouped else heads % op.key_heads
    for rows, seq in context.batch.seqs:
        q, k, v = qkv[rows].unflatten(1, (-1, op.dim)).tensor_split([op.key_heads, 2 * op.key_heads], 1)
        q, k = (unit_length(y, op.eps)[:, key_heads] for y in (q, k))
        state = states[seq.read_slot] if seq.num_computed_tokens else torch.zeros_like(states[0])
        scaled = q * op.dim**-0.5
        read, states[seq.write_slot] = delta_rule(scaled, k, v, decay[rows], beta[rows].sigmoid(), state)
        out[rows] = read.flatten(1)
    return [out]


@computes(Shift)
def _(op: Shift, context: Context, x: Tensor) -> list[Tensor]:
    (last,), out = context.caches[op.cache], x.roll(1, 0)
    for rows, seq in context.batch.seqs:
        out[rows.start] = last[seq.read_slot] if seq.num_computed_tokens else 0
        last[seq.write_slot] = x[rows.stop - 1]
    return [out]
