"""The functions of `ringlet.ops`, on strided tensors of each type."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ringlet import ops
from ringlet.check.case import BF16, FP16, FP32, INT8, CallCase, Case
from ringlet.check.inputs import normal
from ringlet.device import Device
from ringlet.ops.flash_attention.reference import attend
from ringlet.ops.flash_attention.scoring import Scoring
from ringlet.ops.public.packed_tensor import quantize
from ringlet.weights import hadamard

DTYPES = {"fp32": (torch.float32, FP32), "fp16": (torch.float16, FP16), "bf16": (torch.bfloat16, BF16)}

Function = Callable[..., Tensor]


def call(
    ours: Function,
    exact: Function,
    inputs: Sequence[Tensor],
    precision: str,
    least: float = 0,
    **options: Any,
) -> CallCase:
    """Both functions get the inputs as rounded to `precision`. `least` is the tolerance of inner operands."""
    dtype, tolerance = DTYPES[precision]

    def run(device: Device) -> Tensor:
        return ours(*(x.to(device.place, dtype) for x in inputs))

    def reference() -> Tensor:
        return exact(*(x.to(dtype).double() for x in inputs))

    return CallCase(run, reference, tolerance=max(tolerance, least), **options)


def fwht(block: int, precision: str, **options: Any) -> CallCase:
    return call(
        lambda x, signs: ops.fwht(x[..., block:], block=block, signs=signs),
        lambda x, signs: hadamard(x[..., block:] * signs, block),
        [normal(3, 1, 3 * block), normal(2 * block, seed=1).sign()],
        precision,
        **options,
    )


def attention(queries: int, dim: int, precision: str, *, packed: bool = False, **options: Any) -> CallCase:
    def ours(q: Tensor, *kv: Tensor) -> Tensor:
        k, v = (quantize(x, "q8_0") if packed else x for x in kv)
        return ops.attention(q, k, v, causal=True)

    return call(
        ours,
        lambda q, k, v: attend(q, k, v, scoring=Scoring(dim**-0.5)),
        [normal(1, 2, queries, dim), normal(1, 1, 70, dim, seed=1), normal(1, 1, 70, dim, seed=2)],
        precision,
        INT8 if packed else FP16,
        **options,
    )


def attention_with_options(queries: int) -> CallCase:
    """The first head's queries see nothing, and give zeros."""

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
        yield f"ops.attention, {precision}", attention(33, 64, precision)
        yield f"ops.attention, one query, {precision}", attention(1, 128, precision)
    yield "ops.fwht, 8,192", fwht(8192, "fp32", demanding=True)
    yield "ops.fwht, 16,384", fwht(16384, "fp32")
    for name, queries in ("33 queries", 33), ("one query", 1):
        yield f"ops.attention, q8_0, {name}", attention(queries, 256, "fp16", packed=True)
        yield f"ops.attention, every option, {name}", attention_with_options(queries)
        yield f"ops.attention, fp32 heads of 256, {name}", attention(queries, 256, "fp32", gpu_only=True)
