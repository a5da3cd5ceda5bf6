"""Cases for packed weights: every type through every matmul method, and through the embedding."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from ringlet.backends.base import Bucket, pending_token
from ringlet.check.harness.case import FP16, FP32, INT8, Case
from ringlet.check.harness.inputs import Step, chunk, random_gain, random_matrix, random_rotation, rows
from ringlet.check.harness.step_case import StepCase
from ringlet.graph.trace import Rows, embed, linear, norm
from ringlet.quant import TYPES
from ringlet.weights import Rotation

BLAS: dict[str, Any] = {"settings": {"matmul": "blas"}}
PACKED: dict[str, Any] = {"settings": {"matmul": "packed"}}
SLICED: dict[str, Any] = {"settings": {"matmul": "blas", "blas_scratch_mib": 1}}
DP4A: dict[str, Any] = {"settings": {"matmul": "packed"}, "target": "sm_75"}
IN_FP16: dict[str, Any] = {"settings": {"matmul": "fp16"}}
IN_INT8: dict[str, Any] = {"settings": {"matmul": "all-int8"}}
EIGHT_ROWS = Bucket(0, 8)
# These types cover each layout of codes, and each kind of scale.
SAMPLE = "F16", "Q4_K", "Q2_0", "Q8_0", "Q6_K", "IQ4_XS", "IQ2_S", "PTQ1_0"


def exact_in_int8(index: int, x: Tensor) -> Tensor:
    x = (40 * x).round().clamp(-127, 127)
    x[:, ::32] = 127
    return x


def huge(index: int, x: Tensor) -> Tensor:
    return x * 1e5 + 3000


def one_outlier(index: int, x: Tensor) -> Tensor:
    """Put one value past fp16's range in each row, each in a different column."""
    x[range(len(x)), range(0, 250 * len(x), 250)] = 3e6
    return x


def tiny(index: int, x: Tensor) -> Tensor:
    return x * 1e-9


def product(
    type_name: str, height: int, width: int, tokens: int, *, block: int = 0, **options: Any
) -> StepCase:
    """Multiply by a random matrix, which is rotated if there is a `block`."""
    options.setdefault("tolerance", INT8 if tokens == 1 else FP16)
    rotation = random_rotation(width, block) if block else None
    return StepCase(
        lambda x: linear(x, random_matrix(type_name, height, width, rotation)),
        [width],
        rows(tokens),
        **options,
    )


def normed_product(type_name: str, height: int, width: int, **options: Any) -> StepCase:
    def forward(x: Rows) -> Rows:
        return linear(norm(x, random_gain(width)), random_matrix(type_name, height, width))

    return StepCase(forward, [width], rows(1), tolerance=INT8, **options)


def mixed_products(width: int) -> StepCase:
    """Multiply one token by matrices of three types, which share a launch."""

    def forward(x: Rows) -> Rows:
        x, heights = norm(x, random_gain(width)), {"BF16": 16, "Q4_K": 70, "Q2_0": 70}
        short, a, b = (linear(x, random_matrix(name, height, width)) for name, height in heights.items())
        return a + b + linear(short, random_matrix("F32", 70, 16))

    return StepCase(forward, [width], rows(1), tolerance=INT8)


def lookup(type_name: str, width: int, rotation: Rotation | None = None) -> StepCase:
    unread = chunk(0)._replace(tokens=[pending_token(9)])
    steps: list[Step] = [([unread, chunk(1)], [])]
    return StepCase(lambda tokens: embed(tokens, random_matrix(type_name, 11, width, rotation)), [], steps)


def wide_logits(**options: Any) -> StepCase:
    """Merge projections into over 2³¹ elements, whose last columns the next kernel reads in place."""

    def narrow(x: Rows) -> Rows:
        return norm(linear(x, random_matrix("Q8_0", 64, 64)), random_gain(64))

    def both(x: Rows) -> Rows:
        linear(x, random_matrix("Q8_0", 263040, 64))
        return narrow(x)

    return StepCase(
        both, [64], rows(8192), simplified=narrow, tolerance=FP16, gpu_only=True, memory=10 << 30, **options
    )


def cases() -> Iterator[tuple[str, Case]]:
    exact: dict[str, Any] = {"make_input": exact_in_int8, "tolerance": FP32, "int8_tolerance": FP32}
    for name, kind in TYPES.items():
        width = max(kind.block, 32) * 9  # This ends inside a tile and, for blocks of 32, inside a unit.
        methods = {
            "gemv": product(name, 13, width, 1, **exact),
            "gemm": product(name, 70, width, 5, **PACKED),
            "blas": product(name, 19, width, 3, **BLAS),
            "embed": lookup(name, width),
        }
        if kind.dtype is None:
            methods["dp4a"] = product(name, 5, width, 3, **exact, **DP4A)
        for method, case in methods.items():
            sample = SAMPLE if method in ("gemv", "gemm") else SAMPLE[:3]
            yield f"{method} {name}", replace(case, repeats=name not in sample)
    yield "embed, rotated", lookup("Q2_0", 384, random_rotation(384, 128))
    yield "gemv, long rows", product("Q2_0", 9, 64 * 150, 1)
    yield "gemv, teams", product("Q5_K", 70, 5120, 1, **exact)
    yield "gemv, teams of two warps", product("Q2_0", 80, 64 * 144, 1, **exact)
    yield "gemv, three types", mixed_products(2560)
    yield "gemv, many float rows", product("F16", 67, 1100, 1, tolerance=FP32)
    yield "gemv, floats by a few tokens", product("BF16", 3, 300, 3, bucket=EIGHT_ROWS, make_input=huge)
    yield "gemv, floats by more tokens", product("BF16", 3, 1100, 15, bucket=Bucket(0, 16))
    yield "gemm, ragged tiles", product("Q4_K", 131, 512, 130, demanding=True)
    yield "gemm, split", product("Q2_0", 20, 64 * 50, 20, **PACKED)
    yield "gemm, tiles capped at 96", product("Q4_0", 20, 128, 70, settings={"max_tile": 96})
    for name in "Q2_0", "PQ2_0", "TQ2_0":
        repeats = name == "PQ2_0"  # On sm_90, only TQ2_0 takes the plain kernel.
        yield f"int8 {name}", product(name, 70, 2048, 5, block=1024, bucket=EIGHT_ROWS, repeats=repeats)
        yield (
            f"int8 {name}, many tokens",
            product(name, 70, 1024, 65, block=1024, repeats=repeats, demanding=True, **IN_INT8),
        )
    yield "int8, unpacked", product("Q4_K", 99, 1792, 65, bucket=Bucket(0, 66), **IN_INT8)
    yield "dp4a, ragged tiles", product("Q4_K", 3, 2304, 11, **exact, **DP4A)
    yield "blas, in slices", product("F16", 150, 2112, 65, **SLICED)
    yield "blas, unpacked in slices", product("F32", 130, 4096, 2, **SLICED)
    for method, tokens, options in ("gemv", 1, {}), ("gemm", 17, {}), ("dp4a", 2, DP4A), ("blas", 2, BLAS):
        for size in huge, tiny:
            case = product("Q4_0", 9, 1088, tokens, make_input=size, **options)
            yield f"{method}, {size.__name__} activations", case
    for size in huge, tiny:
        yield f"int8, {size.__name__} activations", product("Q2_0", 9, 1024, 3, block=1024, make_input=size)
        unpacked = product("Q4_0", 200, 1024, 65, make_input=size, gpu_only=True, **IN_INT8)
        yield f"int8, unpacked, {size.__name__} activations", unpacked
    # With so few rows several programs share each, and must leave its tally clear for the next launch.
    for size in huge, one_outlier:
        case = product("Q4_0", 9, 2112, 9, make_input=size, replays=2)
        yield f"gemm, {size.__name__.replace('_', ' ')} in shared rows", case

    # A race, such as one between wgmma and the unpacking, may show only on a warm GPU.
    warm: dict[str, Any] = {"replays": 5, "gpu_only": True}
    for tokens in 1, 4, 16, 32, 64, 128, 300:
        for name in TYPES:
            yield f"warm {name}, {tokens} tokens", product(name, 2100, 4096, tokens, **warm, **IN_FP16)
        yield f"warm and tall, {tokens} tokens", product("Q4_K", 26000, 1024, tokens, **warm)
    for name in TYPES:
        yield f"warm {name}, teams", product(name, 8501, 5120, 1, **warm)
    for name in SAMPLE:
        yield f"warm {name}, teams of two warps", product(name, 2128, 17408, 1, **warm)
    yield "warm floats by 16 tokens", product("BF16", 95, 5120, 16, **warm)
    yield "warm norm, which prefetches", normed_product("Q4_K", 8501, 5120, **warm)
    yield "warm and square", product("Q4_K", 4099, 6144, 1, **warm)
    yield "warm blas, in slices", product("Q4_K", 2100, 4096, 300, **warm, **SLICED)
    for tokens in 4, 32, 33, 130, 1100:
        for name, height, width in ("Q2_0", 2112, 17408), ("PQ2_0", 26003, 1024):
            yield (
                f"warm int8 {name}, {tokens} tokens",
                product(name, height, width, tokens, block=1024, **warm, **IN_INT8),
            )
    for name in SAMPLE:
        yield f"warm int8, unpacked {name}", product(name, 2100, 3840, 600, **warm, **IN_INT8)
    yield "warm dp4a", product("Q4_K", 2100, 4096, 30, **warm, **DP4A)
    for method, options in ("gemm", PACKED), ("dp4a", DP4A), ("blas", BLAS):
        yield f"{method}, past 32-bit offsets", wide_logits(**options)
        yield f"{method}, 70,000 tokens", product("Q8_0", 40, 128, 70_000, gpu_only=True, **options)
