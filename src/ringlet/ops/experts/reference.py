"""Here a row of routes is its experts, then their weights."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.ops.experts.bank import Bank
from ringlet.ops.experts.routes import Router
from ringlet.ops.packed_matmul.reference import matmul


def route(logits: Tensor, router: Router) -> Tensor:
    best, chosen = (logits + router.bias.to(logits)).topk(router.slots)
    return pad(torch.cat([chosen.to(logits), best.softmax(1)], 1), (0, router.width - 2 * router.slots))


def fan_out(router: Router, bank: Bank, x: Tensor, routes: Tensor) -> Tensor:
    x = x[:, None].expand(-1, router.slots, -1)
    return torch.stack([_products(x, routes, bank, part) for part in range(bank.parts)], 1).flatten(1)


def fan_in(router: Router, bank: Bank, x: Tensor, routes: Tensor, *shared: Tensor) -> Tensor:
    products = _products(x.unflatten(1, (router.slots, -1)), routes, bank, 0)
    mixed = (products * routes[:, router.slots : 2 * router.slots, None]).sum(1)
    return mixed + shared[0].sigmoid() * shared[1] if shared else mixed


def _products(x: Tensor, routes: Tensor, bank: Bank, part: int) -> Tensor:
    """`[tokens, slots, width]` to `[tokens, slots, height]`."""
    slabs = routes[:, : x.shape[1]].long() * bank.steps[0] + part * bank.steps[1]
    out = x.new_empty((*slabs.shape, bank.height))
    for slab in slabs.unique().tolist():
        start, stop = slab * bank.height, (slab + 1) * bank.height
        y = matmul(x[slabs == slab], bank.matrix.cut(start, stop)) * bank.scales[slab].to(x)
        out[slabs == slab] = y if bank.bias is None else y + bank.bias[start:stop].to(x)
    return out
