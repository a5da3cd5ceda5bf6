"""A mixture of experts. Here a row of routes is its experts, then their weights, all as floats."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.backends.common.context import Context, as_tensor
from ringlet.backends.reference.lowering import computes
from ringlet.backends.reference.matmul import matmul
from ringlet.graph.ops.base import Type
from ringlet.graph.ops.moe import MoeDown, MoeGateUp, TopKRoute
from ringlet.weights import ExpertWeights


@computes(TopKRoute)
def _(op: TopKRoute, context: Context, logits: Tensor) -> list[Tensor]:
    best, chosen = (logits + as_tensor(op.router.bias).to(logits)).topk(op.router.top_k)
    routes = torch.cat([chosen.to(logits), best.softmax(1)], 1)
    return [pad(routes, (0, op.router.routes(Type(logits.shape[1])).width - routes.shape[1]))]


@computes(MoeGateUp)
def _(op: MoeGateUp, context: Context, x: Tensor, routes: Tensor) -> list[Tensor]:
    x = x[:, None].expand(-1, op.router.top_k, -1)
    return [torch.stack([_products(x, routes, op.weights, i) for i in range(op.weights.parts)], 1).flatten(1)]


@computes(MoeDown)
def _(op: MoeDown, context: Context, x: Tensor, routes: Tensor, *shared: Tensor) -> list[Tensor]:
    top_k = op.router.top_k
    products = _products(x.unflatten(1, (top_k, -1)), routes, op.weights, 0)
    mixed = (products * routes[:, top_k : 2 * top_k, None]).sum(1)
    return [mixed + shared[0].sigmoid() * shared[1] if shared else mixed]


def _products(x: Tensor, routes: Tensor, w: ExpertWeights, part: int) -> Tensor:
    """Multiply `[tokens, top_k, width]` into `[tokens, top_k, height]`."""
    slabs = routes[:, : x.shape[1]].long() * w.steps[0] + part * w.steps[1]
    out = x.new_empty((*slabs.shape, w.height))
    for slab in slabs.unique().tolist():
        start, stop = slab * w.height, (slab + 1) * w.height
        y = matmul(x[slabs == slab], w.matrix.cut(start, stop)) * float(w.scales[slab])
        out[slabs == slab] = y if w.bias is None else y + as_tensor(w.bias[start:stop]).to(x)
    return out
