"""What `kernels.py` times: each function of `ringlet.ops` on the shapes of a 27B model, and its baseline."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import logsigmoid, scaled_dot_product_attention

import ringlet
from benchmarks.timing import CYCLED_BYTES
from ringlet import ops

DTYPES = {"fp32": torch.float32, "fp16": torch.float16}


@dataclass(frozen=True)
class Sizes:
    """Random tensors in `place`. `shrink` divides every count, for a dry run."""

    place: torch.device
    shrink: int = 1

    def count(self, full: int) -> int:
        return max(full // self.shrink, 2)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.place)

    def rows(self, width: int, dtype: torch.dtype) -> Tensor:
        """Enough that they cannot stay in the cache."""
        return self.normal(self.count(-(-CYCLED_BYTES // (width * dtype.itemsize))), width, dtype=dtype)

    def cycle(self, make: Callable[[], Sequence[Any]]) -> list[Sequence[Any]]:
        """Sets of inputs, enough that they cannot stay in the cache."""
        first = make()
        sets = -(-CYCLED_BYTES // self.shrink**2 // sum(x.nbytes for x in first))
        return [first, *(make() for _ in range(sets - 1))]


class Baseline(NamedTuple):
    name: str
    function: Callable[..., object]


class Work(NamedTuple):
    function: Callable[..., object]
    inputs: Sequence[Sequence[Any]]  # the arguments of each call
    moved: int = 0  # bytes that a call must read and write, where they are what bounds it
    flops: int = 0
    baseline: Baseline | None = None  # with none, moved bytes are held against a copy's


def copies(sizes: Sizes) -> Iterator[Work]:
    """The driver's copy and an elementwise kernel's. The faster is the baseline."""
    x = sizes.rows(1024, torch.float32)
    return (Work(function, [[x]], 2 * x.nbytes) for function in (torch.clone, torch.neg))


def fwht(block: int, dtype: torch.dtype, sizes: Sizes) -> Work:
    x = sizes.rows(block, dtype)
    return Work(ops.fwht, [[x]], 2 * x.nbytes)


def swiglu_fwht(dtype: torch.dtype, sizes: Sizes) -> Work:
    gate, up, signs = sizes.rows(17408, dtype), sizes.rows(17408, dtype), sizes.normal(17408).sign()
    return Work(partial(ops.swiglu_fwht, block=1024, signs=signs), [[gate, up]], 3 * gate.nbytes)


def add_rms_norm(width: int, dtype: torch.dtype, sizes: Sizes) -> Work:
    x, residual, weight = sizes.rows(width, dtype), sizes.rows(width, dtype), sizes.normal(width, dtype=dtype)
    return Work(ops.add_rms_norm, [[x, residual, weight]], 4 * x.nbytes)


def solve_tri(columns: int, sizes: Sizes) -> Work:
    def system() -> list[Tensor]:
        a, b = (sizes.normal(sizes.count(1536), 64, k, dtype=torch.float32) for k in (64, columns))
        return [(a / 16).tril() + 2 * torch.eye(64, device=a.device), b]

    theirs = Baseline("solve_triangular", partial(torch.linalg.solve_triangular, upper=False))
    return Work(ops.solve_tri, sizes.cycle(system), baseline=theirs)


def attention_decode(cache_type: str, sizes: Sizes) -> Work:
    def operands() -> list[Any]:
        kv = [sizes.normal(1, 4, sizes.count(32768), 256) for _ in "kv"]
        kv = kv if cache_type == "f16" else [ringlet.quantize(x, cache_type) for x in kv]
        return [sizes.normal(1, 24, 1, 256), *kv]

    inputs = sizes.cycle(operands)
    return Work(ops.attention, inputs, sum(x.nbytes for x in inputs[0]))


def _flash(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def attention_causal(heads: int, kv_heads: int, dim: int, sizes: Sizes) -> Work:
    tokens = sizes.count(4096)
    qkv = [sizes.normal(1, count, tokens, dim) for count in (heads, kv_heads, kv_heads)]
    flops, theirs = 2 * heads * tokens**2 * dim, Baseline("SDPA flash", _flash)
    return Work(partial(ops.attention, causal=True), [qkv], flops=flops, baseline=theirs)


def gated_delta_rule(sizes: Sizes) -> Work:
    def operands() -> list[Tensor]:
        tokens = sizes.count(2048)
        qkv = [sizes.normal(1, tokens, heads, 128, dtype=torch.bfloat16) for heads in (16, 16, 48)]
        g, beta = sizes.normal(2, 1, tokens, 48, dtype=torch.float32)
        return [*qkv, logsigmoid(g), beta.sigmoid()]

    rule = partial(ops.gated_delta_rule, output_final_state=True, use_qk_l2norm_in_kernel=True)
    return Work(rule, sizes.cycle(operands))


CASES: dict[str, Callable[[Sizes], Work]] = {
    **{f"fwht {1 << n} {name}": partial(fwht, 1 << n, t) for name, t in DTYPES.items() for n in range(6, 14)},
    **{f"swiglu_fwht 17408/1024 {name}": partial(swiglu_fwht, t) for name, t in DTYPES.items()},
    **{
        f"add_rms_norm {width} {name}": partial(add_rms_norm, width, t)
        for name, t in DTYPES.items()
        for width in (4096, 5120)
    },
    **{f"solve_tri k={k}": partial(solve_tri, k) for k in (64, 128)},
    **{f"attention one query {kind}": partial(attention_decode, kind) for kind in ("f16", "q8_0", "q4_0")},
    "attention causal 24/4 of 256": partial(attention_causal, 24, 4, 256),
    "attention causal 32/8 of 128": partial(attention_causal, 32, 8, 128),
    "gated_delta_rule 16/48 of 128": gated_delta_rule,
}
