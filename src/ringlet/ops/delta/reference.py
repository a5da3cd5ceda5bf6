import torch
from torch import Tensor
from torch.nn.functional import silu


def convolve(x: Tensor, taps: Tensor, ring: Tensor, past: int) -> tuple[Tensor, Tensor]:
    """The causal convolution of `[tokens, channels]` through SiLU, and the ring after those tokens."""
    n = len(taps)
    earlier = torch.arange(past - n + 1, past, device=x.device)
    inputs = torch.cat([torch.where(earlier[:, None] >= 0, ring[earlier % n], 0), x])
    out = (inputs.unfold(0, n, 1) * taps.T.to(x)).sum(-1)
    return silu(out), inputs[-n:].roll((past + len(x)) % n, 0)


def unit_length(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Token by token, over `[tokens, heads, dim]` and gates `[tokens, heads]`."""
    out = torch.empty_like(v)
    for t in range(len(v)):
        state = state * g[t, :, None, None].exp()
        error = v[t, :, :, None] - state @ k[t, :, :, None]
        state = state + beta[t, :, None, None] * error * k[t, :, None, :]
        out[t] = (state @ q[t, :, :, None])[..., 0]
    return out, state
