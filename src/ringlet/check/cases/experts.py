"""Cases for mixtures of experts. The router's logits are an input, so rounding cannot change a choice."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ringlet.check.cases.matmul import DP4A, SAMPLE, exact_in_int8
from ringlet.check.harness.case import FP16, FP32, INT8, Case
from ringlet.check.harness.inputs import Step, chunk, parameter, random_matrix, random_rotation, rows
from ringlet.check.harness.step_case import StepCase
from ringlet.graph.ops.base import Layout
from ringlet.graph.ops.expert_cache import MISSING, CachedRoute, ExpertCache
from ringlet.graph.ops.moe import MoeDown, Router
from ringlet.graph.trace import Rows, apply, clamped_swiglu, linear, operand, swiglu
from ringlet.models.layers.moe import Routing
from ringlet.weights import ExpertWeights

PADDED: list[Step] = [([chunk(0), chunk(1), chunk(2)], [chunk(3, 19)])]  # Row 3 stays NaN, as padding.


def random_experts(
    type_name: str, slabs: int, height: int, width: int, *,
    biased: bool = False, block: int = 0, seed: int = 0,
) -> ExpertWeights:  # fmt: skip
    rotation = random_rotation(width, block) if block else None
    matrix = random_matrix(type_name, slabs * height, width, rotation, seed)
    bias = parameter(matrix.rows, seed=seed + 20) if biased else None
    return ExpertWeights(matrix, 1 + 0.3 * parameter(slabs, seed=seed + 30), bias)


def random_router(experts: int, top_k: int) -> Router:
    """Make a router whose random bias crowds some experts, and leaves some idle."""
    return Router(parameter(experts, seed=40), top_k)


def gate_up(type_name: str, width: int, steps: Sequence[Step], **options: Any) -> StepCase:
    """Make a case in which gate and up alternate in one tensor, with biases."""

    def function(x: Rows, logits: Rows) -> Rows:
        weights = replace(random_experts(type_name, 10, 16, width, biased=True), parts=2, alternating=True)
        return swiglu(*Routing(random_router(5, 2), logits).gate_up(x, weights))

    return StepCase(function, [width, 5], steps, **options)


def down_projection(type_name: str, width: int, steps: Sequence[Step], **options: Any) -> StepCase:
    """Make a case for the down projection, with biases and a shared expert."""

    def function(x: Rows, logits: Rows, *shared: Rows) -> Rows:
        weights = random_experts(type_name, 6, 16, width, biased=True)
        return Routing(random_router(6, 3), logits).down(x, weights, shared)

    return StepCase(function, [3 * width, 6, 1, 16], steps, **options)


def cached(steps: Sequence[Step], *, hits: bool, **options: Any) -> StepCase:
    """Make a case for the hits, or the misses, of a cache that holds three of six experts out of order."""

    def function(x: Rows, logits: Rows, shared: Rows) -> Rows:
        router, weights = random_router(6, 3), random_experts("F16", 6, 16, 64)
        cache = ExpertCache([weights], 6, 3)
        cache.slots[:] = 2, MISSING, MISSING, 0, MISSING, 1
        down = MoeDown(router, cache.copies[weights] if hits else weights)
        routes = apply(CachedRoute(router, cache, hits), logits)
        return apply(down, operand(x, weights.matrix, Layout.for_experts(weights.matrix)), routes, shared)

    return StepCase(function, [3 * 64, 6, 16], steps, offloads=True, **options)


def scored(steps: Sequence[Step], rule: dict[str, Any], **options: Any) -> StepCase:
    """Make a case for a router of 12 experts that is not plain, with a shared expert that has no gate."""

    def function(x: Rows, logits: Rows, shared: Rows) -> Rows:
        router = replace(random_router(12, 3), **rule)
        return Routing(router, logits).down(x, random_experts("Q8_0", 12, 16, 64), [shared])

    return StepCase(function, [3 * 64, 12, 16], steps, **options)


def layer(
    types: str, experts: int, top_k: int, width: int, inner: int, tokens: int, *, biased: bool = False,
    block: int = 0, **options: Any,
) -> StepCase:  # fmt: skip
    """Make a case for a whole MoE layer. `types` names the weight types of gate, up and down."""

    def function(x: Rows, logits: Rows) -> Rows:
        shapes = zip(types.split(), (inner, inner, width), (width, width, inner), strict=True)
        gate, up, down = (
            random_experts(name, experts, *shape, biased=biased, block=block, seed=seed)
            for seed, (name, *shape) in enumerate(shapes)
        )
        routing = Routing(random_router(experts, top_k), logits)
        return routing.down(swiglu(*routing.gate_up(x, *gate.joined(up))), down)

    options.setdefault("tolerance", 2 * (INT8 if tokens <= 4 else FP16))
    return StepCase(function, [width, experts], rows(tokens), int8_tolerance=2 * INT8, **options)


def rounded_once(type_name: str, tokens: int, **options: Any) -> StepCase:
    """Make a case for a layer whose input is exact in int8, so it has the limit of a single rounding.

    Random Q2_0 weights average 0.5. Two such matrices would add up the input's rounding errors in phase.
    """
    case = layer(f"{type_name} " * 3, 9, 3, 768, 256, tokens, make_input=exact_operand, **options)
    return replace(case, tolerance=min(case.tolerance, INT8), int8_tolerance=INT8)


def beside_shared_expert(**rule: Any) -> StepCase:
    """Make a one-token case in which each kernel of horizontal fusion has an independent neighbour."""

    def function(x: Rows, logits: Rows) -> Rows:
        routing = Routing(replace(random_router(5, 2), **rule), logits)
        gate, up = (linear(x, random_matrix(name, 288, 576, seed=3)) for name in ("Q8_0", "Q4_0"))
        shared = linear(swiglu(gate, up), random_matrix("Q5_0", 16, 288))
        weights = replace(random_experts("Q8_0", 10, 64, 576), parts=2)
        inner = swiglu(*routing.gate_up(x, weights))
        share = linear(x, random_matrix("F32", 1, 576))
        return routing.down(inner, random_experts("Q8_0", 5, 16, 64), [share, shared])

    return StepCase(function, [576, 5], rows(1), tolerance=2 * INT8, int8_tolerance=2 * INT8)


def exact_operand(index: int, x: Tensor) -> Tensor:
    """Make the operand exact in int8, and small, so that the biases and the shared expert matter."""
    return x if index else exact_in_int8(index, x) / 64


def huge_operand(index: int, x: Tensor) -> Tensor:
    return x if index else x * 1e5 + 3000


def cases() -> Iterator[tuple[str, Case]]:
    exact: dict[str, Any] = {"make_input": exact_operand, "tolerance": FP32, "int8_tolerance": FP32}
    batched: dict[str, Any] = {"make_input": exact_operand, "tolerance": FP16, "int8_tolerance": FP32}
    huge: dict[str, Any] = {"make_input": huge_operand, "tolerance": FP16}
    two: list[Step] = [([chunk(0), chunk(1)], [])]
    yield "clamped swiglu", StepCase(clamped_swiglu, [77, 77], rows(2), make_input=lambda index, x: 8 * x)
    yield "experts, gate and up", gate_up("Q4_K", 256, rows(1), **exact)
    yield "experts, gate and up by floats", gate_up("F16", 64 * 33, two, **huge)
    yield "experts, gate and up in batches", gate_up("Q4_K", 256, PADDED, **batched, demanding=True)
    yield "experts, down", down_projection("Q4_K", 1536, two, **exact, **DP4A)
    yield "experts, down in batches", down_projection("F16", 192, PADDED, **huge)
    steered: dict[str, Any] = {"selection_bias": 0.3 * parameter(12, seed=41), "scale": 2.5}
    grouped = steered | {"sigmoid": True, "groups": 4, "groups_used": 2}
    yield "experts, sigmoid router with groups", scored(PADDED, grouped, **batched)
    yield "experts, router without renormalisation", scored(two, steered | {"renormalize": False}, **exact)
    yield "experts beside a shared expert", beside_shared_expert()
    yield "experts beside a shared expert, sigmoid router", beside_shared_expert(sigmoid=True)

    warm: dict[str, Any] = {"replays": 5, "gpu_only": True}
    for tokens in 1, 4, 32, 300, 2048:  # Real widths, but fewer experts, which are slow to generate.
        qwen35 = layer("Q4_K Q4_K Q6_K", 12, 8, 2048, 512, tokens, **warm)
        yield f"experts of Qwen3.5, {tokens} tokens", qwen35
    for tokens in 1, 300:
        gpt_oss = layer("MXFP4 " * 3, 5, 4, 2880, 2880, tokens, biased=True, **warm)
        mixtral = layer("Q4_K Q6_K Q6_K", 3, 2, 256, 14336, tokens, **warm)
        yield f"experts of gpt-oss, {tokens} tokens", gpt_oss
        yield f"experts of Mixtral, {tokens} tokens", mixtral
        yield f"experts, 256 of them, {tokens} tokens", layer("Q8_0 " * 3, 256, 8, 128, 64, tokens, **warm)
        rotated = layer("Q2_0 " * 3, 9, 3, 768, 256, tokens, block=128, **warm)
        yield f"experts, rotated, {tokens} tokens", rotated
        for name in SAMPLE:
            yield f"experts in {name}, {tokens} tokens", rounded_once(name, tokens, **warm)
    yield "experts on Turing", layer("Q4_K Q4_K Q6_K", 9, 3, 768, 256, 300, target="sm_75", **warm)
    yield "experts, 80,000 pairs", layer("Q8_0 Q8_0 Q8_0", 16, 8, 128, 64, 10_000, gpu_only=True)
    yield "host experts, cached", cached(rows(1), hits=True, tolerance=INT8)
    yield "host experts, cached, sorted", cached(PADDED, hits=True, tolerance=FP16)
    yield "host experts, not cached", cached(PADDED, hits=False, tolerance=FP16)
