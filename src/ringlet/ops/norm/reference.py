import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalizes each run of `len(weight)` columns: the whole row, or a head."""
    runs = torch.unflatten(x, -1, (-1, len(weight)))
    return (runs * (runs.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.to(x)).flatten(-2)
