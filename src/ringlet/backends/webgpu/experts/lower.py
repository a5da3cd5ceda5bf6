"""Binds the routing and the matmuls of a mixture of experts. A *pair* is a token and one of its experts."""

from dataclasses import replace
from typing import Any

from ringlet.backends.base import Launch
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Array, GpuBuffer, Scalars, Vectors
from ringlet.backends.webgpu.core.context import BufferList, Context, ceil_div, power_of_two
from ringlet.backends.webgpu.core.device import Device
from ringlet.backends.webgpu.matmul.lower import Product
from ringlet.graph.memory import Needs
from ringlet.graph.ops.moe import TINY_SUM, MoeDown, MoeGateUp, MoeMatmul, Router, TopKRoute
from ringlet.quant import DType

MAX_GEMV_PAIRS = 2  # for each expert; with more, the pairs are sorted so that they share the weights


def _routes(router: Router, routes: GpuBuffer) -> dict[str, Any]:
    words = Array(replace(routes, dtype=DType.I32), "u32")
    return {"routes": words, "ROUTES_WIDTH": routes.width, "TOP_K": router.top_k}


def _scratch(op: MoeMatmul, rows: int) -> tuple[tuple[int, int], tuple[int]]:
    """Return the shapes of the pairs' products, which only the down projection keeps, and of their order."""
    top_k = op.router.top_k
    return (rows, top_k * op.weights.height * isinstance(op, MoeDown)), (
        2 * op.router.experts + rows * top_k,
    )


def needs(op: MoeDown, rows: int, device: Device) -> Needs:
    (_, width), (order,) = _scratch(op, rows)
    return Needs(scratch=4 * (rows * width + order) + 512)


@lowers(TopKRoute)
def lower_route(op: TopKRoute, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    router, (logits,) = op.router, inputs
    threads = max(min(power_of_two(router.experts), 256), power_of_two(router.top_k), 32)
    launch = context.launch(
        "experts/route", [len(logits)], THREADS=threads,
        EXPERTS=router.experts, GROUPS=router.groups, GROUPS_USED=router.groups_used, SIGMOID=router.sigmoid,
        PLAIN=router.is_plain, RENORMALIZE=router.renormalize, SCALE=float(router.scale), TINY_SUM=TINY_SUM,
        logits=Scalars(logits), **_routes(router, outputs[0]),
        **context.constants(BIAS=router.bias, STEERING=router.selection_bias),
    )  # fmt: skip
    return [launch]


def bind_products(
    op: MoeMatmul, context: Context, x: GpuBuffer, routes: GpuBuffer, y: GpuBuffer, order: GpuBuffer
) -> list[Launch]:
    w, router, pairs = op.weights, op.router, len(x) * op.router.top_k
    product = Product(context, w.matrix, w.height, x, y)
    slabs = {"PARTS": w.parts, "EXPERT_STEP": w.steps[0], "PART_STEP": w.steps[1]}
    arguments = slabs | context.constants(SCALES=w.scales, BIAS=w.bias)
    if pairs <= MAX_GEMV_PAIRS * router.experts:
        return product.gemv(pairs, w.parts, **_routes(router, routes), **arguments)
    shared = {"sorted": Array(replace(order, dtype=DType.I32), "u32"), "EXPERTS": router.experts}
    sort = context.launch(
        "experts/sort_pairs",
        [router.experts],
        THREADS=256,
        table=context.table,
        **_routes(router, routes),
        **shared,
    )
    depth, expected = router.experts * w.parts, pairs // router.experts
    return [sort, *product.gemm(len(x), depth, expected=expected, TOP_K=router.top_k, **shared, **arguments)]


@lowers(MoeGateUp)
def lower_gate_up(op: MoeGateUp, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    (x, routes), (_, order) = inputs, context.store.scratch(*_scratch(op, len(inputs[0])))
    return bind_products(op, context, x, routes, outputs[0], order)


@lowers(MoeDown, needs=needs)
def lower_down(op: MoeDown, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    (x, routes, *shared), (out,) = inputs, outputs
    products, order = context.store.scratch(*_scratch(op, len(x)))
    added = dict(
        zip(("added", "gate"), [*map(Vectors, shared[-1:]), *map(Scalars, shared[:-1])], strict=False)
    )
    mix = context.launch(
        "experts/mix", [ceil_div(out.width, 256), len(out)], THREADS=64, HEIGHT=out.width,
        products=Vectors(products), out=Vectors(out), **_routes(op.router, routes), **added,
    )  # fmt: skip
    return [*bind_products(op, context, x, routes, products, order), mix]
