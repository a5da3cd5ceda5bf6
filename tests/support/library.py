"""What the tests of the public functions share."""

import pytest
import torch

TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}

every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def exact(x):
    return x.detach().to("cpu", torch.float64, copy=True)


def error(actual, expected):
    """Relative, over the whole tensor. NaN fails every comparison."""
    assert actual.shape == expected.shape
    return float((exact(actual) - exact(expected)).norm() / exact(expected).norm())


def sylvester(x, block):
    """The unscaled transform, as a Kronecker product of two explicit matrices."""

    def matrix(size):
        h = torch.ones(1, 1, dtype=x.dtype)
        while len(h) < size:
            h = torch.cat([torch.cat([h, h], 1), torch.cat([h, -h], 1)])
        return h

    inner = min(block, 128)
    return (matrix(block // inner) @ x.reshape(-1, block // inner, inner) @ matrix(inner)).view(x.shape)


def recurrence(
    q, k, v, g, beta, *, scale=None, initial_state=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None
):
    """The gated delta rule as its paper states it, in float64."""
    batch, tokens, heads, value_dim = v.shape
    edges = [i * tokens for i in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    q, k, v, g, beta = (exact(x).flatten(0, 1) for x in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (
        x[:, torch.arange(heads) // (heads // x.shape[1])] for x in (q * (scale or q.shape[-1] ** -0.5), k)
    )
    out, states = torch.zeros_like(v), v.new_zeros(len(edges) - 1, heads, q.shape[-1], value_dim)
    if initial_state is not None:
        states += exact(initial_state)
    for state, start, stop in zip(states, edges, edges[1:], strict=False):
        for t in range(start, stop):
            state *= g[t, :, None, None].exp()
            state += torch.einsum(
                "h,hk,hv->hkv", beta[t], k[t], v[t] - torch.einsum("hkv,hk->hv", state, k[t])
            )
            out[t] = torch.einsum("hkv,hk->hv", state, q[t])
    return out.view(batch, tokens, heads, value_dim), states
