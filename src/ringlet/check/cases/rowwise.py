"""Cases for norms and elementwise ops, with their epilogues."""

from collections.abc import Iterator
from dataclasses import replace

from ringlet.check.harness.case import FP16, INT8, Case
from ringlet.check.harness.inputs import parameter, random_gain, random_matrix, random_rotation, rows
from ringlet.check.harness.step_case import StepCase
from ringlet.graph import trace
from ringlet.graph.ops.elementwise import Elementwise
from ringlet.graph.ops.epilogue import Epilogue
from ringlet.graph.trace import Rows, add_bias, apply, columns, concat, linear, norm, scale, soft_cap, swiglu
from ringlet.models.layers.linear import LoraWeights, Projection, project
from ringlet.weights import Rotation


def rotated(x: Rows, rotation: Rotation) -> Rows:
    return apply(Elementwise(epilogue=Epilogue(rotation)), x)


def add_norm(count: int, width: int) -> StepCase:
    return StepCase(lambda a, b: norm(a + b, random_gain(width)) + (a + b), [width] * 2, rows(count))


def add_norm_into_matmuls(count: int, width: int, gain_scale: float = 1) -> StepCase:
    """Make a case that keeps the sum, and feeds the norm to a rotated matrix and an unrotated one."""

    def function(a: Rows, b: Rows) -> Rows:
        gain = random_gain(width)
        gain.weight[:] *= gain_scale
        folded = random_matrix("Q2_0", 32, width, random_rotation(width, 64))
        plain, normed = random_matrix("BF16", 32, width), norm(total := a + b, gain)
        return linear(normed, folded) + linear(normed, plain) + linear(total, plain)

    return StepCase(function, [width, width], rows(count), tolerance=INT8 if count == 1 else FP16)


def gated_heads(count: int) -> StepCase:
    gain, rotation = random_gain(64), random_rotation(384, 128, regroup=(2, 6))
    return StepCase(lambda z, o: rotated(swiglu(z, norm(o, gain)), rotation), [384, 384], rows(count))


def swiglu_hadamard(width: int, rotation: Rotation) -> StepCase:
    large = rotation.block > 1024
    return StepCase(lambda a, b: rotated(swiglu(a, b), rotation), [width] * 2, rows(1), demanding=large)


def adapted(tokens: int) -> StepCase:
    """Make a case with a LoRA adapter, whose factors are the narrowest matrices that a model has."""
    lora = LoraWeights(random_matrix("F32", 16, 128), random_matrix("F32", 72, 16))
    w = Projection(random_matrix("Q4_0", 72, 128, random_rotation(128, 64)), 0.5, (lora,), parameter(72))
    return StepCase(lambda x: project(x, w), [128], rows(tokens), tolerance=INT8, gpu_only=True)


def cases() -> Iterator[tuple[str, Case]]:
    for count in 1, 18:
        yield f"norm, {count}", StepCase(lambda x: norm(x, random_gain(1100)), [1100], rows(count))
        yield f"add + norm, {count}", add_norm(count, 1100)
        yield f"add + norm into matmuls, {count}", add_norm_into_matmuls(count, 1088)
        yield f"head norm + swiglu + regroup, {count}", gated_heads(count)
    yield "add + norm into matmuls, unfused", replace(add_norm_into_matmuls(1, 1088), fused=False)
    yield "head norm + swiglu + regroup, unfused", replace(gated_heads(1), fused=False)
    yield "norm past fp16", add_norm_into_matmuls(5, 128, gain_scale=1e5)
    yield "sigmoid gate", StepCase(trace.sigmoid_gate, [77, 77], rows(2))
    yield "scale + adapter + bias, 1", adapted(1)
    yield "scale + adapter + bias, 18", adapted(18)
    yield "geglu", StepCase(trace.geglu, [77, 77], rows(2), make_input=lambda index, x: 4 * x)
    yield "scale + bias", StepCase(lambda x: add_bias(scale(x, 0.3), parameter(77)), [77], rows(2))
    yield "soft cap", StepCase(lambda x: soft_cap(x, 30), [77], rows(2), make_input=lambda index, x: 40 * x)
    yield "swiglu + hadamard 64", swiglu_hadamard(576, Rotation(64))
    yield "swiglu + hadamard 1024", swiglu_hadamard(3072, random_rotation(3072, 1024))
    yield "swiglu + hadamard 4096", swiglu_hadamard(4096, random_rotation(4096, 4096))
    yield "concat", StepCase(lambda a, b: concat(a, columns(b, 3, 1100), a), [37, 1200], rows(3))
    yield "add + norm, 70,000 tokens", replace(add_norm(70_000, 64), gpu_only=True)
