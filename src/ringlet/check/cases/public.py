"""Cases for the functions of `ringlet.ops`, on strided tensors of each type."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, rms_norm, silu

from ringlet import ops
from ringlet.backends.base import Backend
from ringlet.backends.common.backend import place_of
from ringlet.backends.common.context import TensorList
from ringlet.backends.common.scoring import Scoring
from ringlet.backends.reference.attention import attend
from ringlet.backends.reference.delta import delta_rule
from ringlet.check.harness.case import BF16, FP16, FP32, INT8, CallCase, Case
from ringlet.check.harness.inputs import (
    delta_inputs,
    lower_triangular,
    normal,
    random_packed,
    random_rotation,
    random_signs,
)
from ringlet.ops.public.packed_tensor import PackedTensor, quantize
from ringlet.weights import hadamard

DTYPES = {"fp32": (torch.float32, FP32), "fp16": (torch.float16, FP16), "bf16": (torch.bfloat16, BF16)}

Function = Callable[..., Tensor]


def call(
    ours: Function, exact: Function, inputs: TensorList, precision: str, least: float = 0, **options: Any
) -> CallCase:
    """Compare `ours` with `exact` on inputs rounded to `precision`, with a tolerance of at least `least`."""
    dtype, tolerance = DTYPES[precision]

    def run(backend: Backend) -> Tensor:
        return ours(*(x.to(place_of(backend), dtype) for x in inputs))

    def reference() -> Tensor:
        return exact(*(x.to(dtype).double() for x in inputs))

    return CallCase(run, reference, tolerance=max(tolerance, least), **options)


def fwht(block: int, precision: str, **options: Any) -> CallCase:
    return call(
        lambda x, signs: ops.fwht(x[..., block:], block=block, signs=signs),
        lambda x, signs: hadamard(x[..., block:] * signs, block),
        [normal(3, 1, 3 * block), random_signs(2 * block)],
        precision,
        **options,
    )


def swiglu_fwht(precision: str) -> CallCase:
    return call(
        lambda both, signs: ops.swiglu_fwht(*both.chunk(2, -1), block=128, signs=signs),
        lambda both, signs: hadamard(silu(both[:, :384]) * both[:, 384:] * signs, 128),
        [normal(11, 2 * 384), random_signs(384)],
        precision,
    )


def add_rms_norm(width: int, precision: str) -> CallCase:
    """Make a case in which both results overwrite the inputs."""

    def ours(both: Tensor, weight: Tensor) -> Tensor:
        x, residual = both.clone().chunk(2, -1)
        return torch.stack(ops.add_rms_norm(x, residual, weight, out=x, sum_out=residual))

    def exact(both: Tensor, weight: Tensor) -> Tensor:
        summed = both[:, :width] + both[:, width:]
        return torch.stack([rms_norm(summed, [width], weight, 1e-6), summed])

    return call(ours, exact, [normal(3, 2 * width), normal(width, seed=1)], precision)


def solve_tri(n: int, columns: int, precision: str, *, unit: bool = False, **options: Any) -> CallCase:
    return call(
        lambda a, b: ops.solve_tri(a, b.mT, unit_diagonal=unit),
        lambda a, b: torch.linalg.solve_triangular(a, b.mT, upper=False, unitriangular=unit),
        [lower_triangular(2, n), normal(2, columns, n, seed=1)],
        precision,
        **options,
    )


def gated_delta_rule(key_dim: int, value_dim: int, precision: str, **options: Any) -> CallCase:
    """Run two sequences end to end, with two value heads on one key head. Compare outputs and states."""
    bounds = [0, 67, 70]

    def ours(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, before: Tensor) -> Tensor:
        out, after = ops.gated_delta_rule(
            q, k, v, g, beta, initial_state=before, output_final_state=True, use_qk_l2norm_in_kernel=True,
            cu_seqlens=torch.tensor(bounds, device=q.device),
        )  # fmt: skip
        assert after is not None
        return torch.cat([out.flatten(0, 2), after.flatten(0, 2)])

    def exact(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, before: Tensor) -> Tensor:
        q, k = (normalize(x, dim=-1).expand(-1, -1, 2, -1) for x in (q, k))
        sequences = (x[0].tensor_split(bounds[1:-1]) for x in (q * key_dim**-0.5, k, v, g, beta))
        outs, states = zip(*map(delta_rule, *sequences, before.mT), strict=True)
        return torch.cat([torch.cat(outs).flatten(0, 1), torch.stack(states).mT.flatten(0, 2)])

    inputs = [*delta_inputs(1, bounds[-1], 1, 2, key_dim, value_dim), normal(2, 2, key_dim, value_dim)]
    return call(ours, exact, inputs, precision, FP16, **options)


def matmul(type_name: str, tokens: int, precision: str) -> CallCase:
    packed, rotation = random_packed(type_name, 37, 256), random_rotation(256, 128)
    weight_in = partial(PackedTensor.from_blocks, packed.type, packed.blocks, rotation)
    return call(
        lambda x: ops.matmul(x[:, 8:], weight_in(x.device)),
        lambda x: rotation.forward(x[:, 8:]) @ packed.dequantize().double().T,
        [normal(tokens, 8 + 256)],
        precision,
        INT8 if tokens == 1 else FP16,
    )


def attention(queries: int, dim: int, precision: str, *, packed: bool = False, **options: Any) -> CallCase:
    def ours(q: Tensor, *kv: Tensor) -> Tensor:
        k, v = (quantize(x, "q8_0") if packed else x for x in kv)
        return ops.attention(q, k, v, causal=True)

    def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, scoring=Scoring(dim**-0.5))

    qkv = normal(1, 2, queries, dim), normal(1, 1, 70, dim, seed=1), normal(1, 1, 70, dim, seed=2)
    return call(ours, exact, qkv, precision, INT8 if packed else FP16, **options)


def attention_with_options(queries: int) -> CallCase:
    """Use every option at once. The mask hides all keys from the first head, which must give zeros."""

    def scoring(slopes: Tensor, sinks: Tensor, mask: Tensor) -> dict[str, Any]:
        return {"mask": mask > 0, "alibi_slopes": slopes, "softcap": 5.0, "window": 50, "sinks": sinks}

    mask = normal(1, 2, queries, 70, seed=3).index_fill(1, torch.tensor(0), -1)
    qkv = normal(1, 2, queries, 80), normal(1, 2, 70, 80, seed=1), normal(1, 2, 70, 80, seed=2)
    return call(
        lambda q, k, v, *rest: ops.attention(q, k, v, scale=0.2, **scoring(*rest)),
        lambda q, k, v, *rest: attend(q, k, v, scoring=Scoring(0.2, False, **scoring(*rest))),
        [*qkv, torch.tensor([[0.5, 0.1]]), normal(2), mask],
        "fp16",
    )


def cases() -> Iterator[tuple[str, Case]]:
    for precision in DTYPES:
        yield f"ops.fwht, {precision}", fwht(64, precision)
        yield f"ops.swiglu_fwht, {precision}", swiglu_fwht(precision)
        yield f"ops.add_rms_norm, {precision}", add_rms_norm(1100, precision)
        yield f"ops.solve_tri, {precision}", solve_tri(20, 9, precision)
        yield f"ops.gated_delta_rule, {precision}", gated_delta_rule(32, 64, precision)
        yield f"ops.matmul, {precision}", matmul("Q4_K", 5, precision)
        yield f"ops.matmul, one token, {precision}", matmul("Q2_0", 1, precision)
        yield f"ops.attention, {precision}", attention(33, 64, precision)
        yield f"ops.attention, one query, {precision}", attention(1, 128, precision)
    for tokens in 2, 4:  # These bound the range in which a card with matrix cores may still take dp4a.
        yield f"ops.matmul, {tokens} tokens", matmul("Q2_0", tokens, "fp16")
    yield "ops.fwht, 8,192", fwht(8192, "fp32", demanding=True)
    yield "ops.fwht, 16,384", fwht(16384, "fp32")
    yield "ops.add_rms_norm, 17,000", add_rms_norm(17000, "fp32")
    yield "ops.solve_tri, 64 by 200", solve_tri(64, 200, "fp32", demanding=True)
    yield "ops.solve_tri, unit diagonal", solve_tri(20, 9, "fp32", unit=True)
    yield "ops.solve_tri, 65 rows", solve_tri(65, 9, "fp32")
    for dim in 128, 256:
        yield f"ops.gated_delta_rule, heads of {dim}", gated_delta_rule(dim, dim, "fp32", gpu_only=True)
    for name, queries in ("33 queries", 33), ("one query", 1):
        yield f"ops.attention, q8_0, {name}", attention(queries, 256, "fp16", packed=True)
        yield f"ops.attention, every option, {name}", attention_with_options(queries)
        yield f"ops.attention, fp32 heads of 256, {name}", attention(queries, 256, "fp32", gpu_only=True)
