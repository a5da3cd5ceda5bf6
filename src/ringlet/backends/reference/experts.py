"""A mixture of experts. Here a row of routes is its experts, then their weights, all as floats."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.backends.common.context import Context, as_tensor
from ringlet.backends.reference.lowering import computes
from ringlet.backends.reference.matmul import matmul
from ringlet.graph.ops.base import Type
from ringlet.graph.ops.expert_cache import MISSING, CachedRoute
from ringlet.graph.ops.moe import TINY_SUM, MoeDown, MoeGateUp, TopKRoute
from ringlet.weights import ExpertWeights


@computes(TopKRoute)
def route(op: TopKRoute, context: Context, logits: Tensor) -> list[Tensor]:
    router = op.router
    logits = logits + as_tensor(router.bias).to(logits)
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
    keys = logits if router.is_plain else scores
    if router.selection_bias is not None:
        keys = keys + as_tensor(router.selection_bias).to(keys)
    if router.groups > 1:
        keys = _in_best_groups(keys.unflatten(1, (router.groups, -1)), router.groups_used).flatten(1)
    chosen = keys.topk(router.top_k).indices
    weights = scores.gather(1, chosen)
    if router.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + TINY_SUM)
    routes = torch.cat([chosen.to(logits), weights * router.scale], 1)
    return [pad(routes, (0, router.routes(Type(logits.shape[1])).width - routes.shape[1]))]


@computes(CachedRoute)
def _(op: CachedRoute, context: Context, logits: Tensor) -> list[Tensor]:
    (routes,) = route(op, context, logits)
    chosen, weights = routes[:, : 2 * op.router.top_k].chunk(2, 1)
    slots = as_tensor(op.cache.slots).to(routes)[chosen.long()]
    kept = (slots != MISSING) == op.hits
    chosen[:], weights[:] = (slots if op.hits else chosen) * kept, weights * kept
    return [routes]


def _in_best_groups(keys: Tensor, used: int) -> Tensor:
    """Take `[tokens, groups, experts]`, and set to -inf all but the `used` groups with the best two keys."""
    ratings = keys.topk(2).values.sum(2)
    dropped = torch.ones_like(ratings, dtype=torch.bool).scatter(1, ratings.topk(used).indices, False)
    return keys.masked_fill(dropped[:, :, None], -torch.inf)


@computes(MoeGateUp)
def _(op: MoeGateUp, context: Context, x: Tensor, routes: Tensor) -> list[Tensor]:
    x = x[:, None].expand(-1, op.router.top_k, -1)
    return [torch.stack([_products(x, routes, op.weights, i) for i in range(op.weights.parts)], 1).flatten(1)]


@computes(MoeDown)
def _(op: MoeDown, context: Context, x: Tensor, routes: Tensor, *shared: Tensor) -> list[Tensor]:
    top_k = op.router.top_k
    products = _products(x.unflatten(1, (top_k, -1)), routes, op.weights, 0)
    mixed = (products * routes[:, top_k : 2 * top_k, None]).sum(1)
    opening = shared[0].sigmoid() if len(shared) > 1 else 1
    return [mixed + opening * shared[-1] if shared else mixed]


def _products(x: Tensor, routes: Tensor, w: ExpertWeights, part: int) -> Tensor:
    """Multiply `[tokens, top_k, width]` into `[tokens, top_k, height]`."""
    slabs = routes[:, : x.shape[1]].long() * w.steps[0] + part * w.steps[1]
    out = x.new_empty((*slabs.shape, w.height))
    for slab in slabs.unique().tolist():
        start, stop = slab * w.height, (slab + 1) * w.height
        y = matmul(x[slabs == slab], w.matrix.cut(start, stop)) * float(w.scales[slab])
        out[slabs == slab] = y if w.bias is None else y + as_tensor(w.bias[start:stop]).to(x)
    return out
