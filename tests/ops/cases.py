"""Awkward cases for every kernel of a step. Each runs against its reference, and compiles for sm_90."""

import torch

from ringlet.graph.trace import attend, embed, gated_delta, linear, norm, sigmoid_gate, swiglu
from ringlet.ops.batch import latest_of
from ringlet.ops.delta import GatedDelta
from ringlet.ops.elementwise import Elementwise
from ringlet.ops.flash_attention import Attention, Rope
from ringlet.ops.sink import Sink
from ringlet.quant import TYPES
from ringlet.weights import Rotation
from tests.support.graphs import Case, chunk, normal, random_gain, random_matrix, random_rotation, rows

FP32, FP16, INT8 = 1e-5, 3e-3, 2e-2
CASES = {}


def exact_in_int8(index, x):
    x = (40 * x).round().clamp(-127, 127)
    x[:, ::32] = 127
    return x


def matmul(type_name, n, k, count, tolerance, make_input=lambda index, x: x):
    matrix = random_matrix(type_name, n, k)
    return Case(lambda x: linear(x, matrix), [k], rows(count), tolerance, make_input)


def lookup(type_name, width, rotation=None):
    table = random_matrix(type_name, 11, width, rotation)
    unread = chunk(0)._replace(tokens=[latest_of(9)])
    return Case(lambda tokens: embed(tokens, table), [], [([unread, chunk(1)], [])], FP32)


for name, kind in TYPES.items():
    width = max(kind.block, 32) * 9  # ends inside a tile and, for blocks of 32, inside a unit
    CASES[f"gemv {name}"] = matmul(name, 13, width, 1, FP32, exact_in_int8)
    CASES[f"gemm {name}"] = matmul(name, 70, width, 3, FP16)
    CASES[f"embed {name}"] = lookup(name, width)
CASES["embed, rotated"] = lookup("Q2_0", 384, random_rotation(384, 128))
CASES["gemv, long rows"] = matmul("Q2_0", 9, 64 * 150, 1, INT8)
CASES["gemv, many float rows"] = matmul("F16", 67, 1100, 1, FP32)
CASES["gemm, ragged tiles"] = matmul("Q4_K", 131, 512, 130, FP16)
CASES["gemm, split"] = matmul("Q2_0", 20, 64 * 50, 20, FP16)
for count in (1, 3, 17):
    tolerance = INT8 if count == 1 else FP16
    CASES[f"huge activations, {count}"] = matmul(
        "Q4_0", 9, 1088, count, tolerance, lambda i, x: x * 1e5 + 3000
    )
    CASES[f"tiny activations, {count}"] = matmul("Q4_0", 9, 1088, count, tolerance, lambda i, x: x * 1e-9)


def rotated(x, rotation):
    return x.through(Elementwise(sink=Sink(rotation)))


def add_norm(count, width, gain_scale=1):
    """The sum is kept, and the norm feeds a rotated matrix and an unrotated one."""
    gain = random_gain(width)
    gain.weight.mul_(gain_scale)
    folded, plain = (
        random_matrix("Q2_0", 32, width, random_rotation(width, 64)),
        random_matrix("BF16", 32, width),
    )

    def function(a, b):
        normed = norm(total := a + b, gain)
        return linear(normed, folded) + linear(normed, plain) + linear(total, plain)

    return Case(function, [width, width], rows(count), INT8 if count == 1 else FP16)


def gated_heads(count):
    gain, rotation = random_gain(64), random_rotation(384, 128, regroup=(2, 6))
    return Case(lambda z, o: rotated(swiglu(z, norm(o, gain)), rotation), [384, 384], rows(count), FP32)


GAIN = random_gain(1100)
for count in (1, 18):
    CASES[f"norm, {count}"] = Case(lambda x: norm(x, GAIN), [1100], rows(count), FP32)
    CASES[f"add + norm, {count}"] = Case(
        lambda a, b: norm(a + b, GAIN) + (a + b), [1100] * 2, rows(count), FP32
    )
    CASES[f"add + norm into matmuls, {count}"] = add_norm(count, 1088)
    CASES[f"head norm + swiglu + regroup, {count}"] = gated_heads(count)
CASES["norm past fp16"] = add_norm(2, 128, gain_scale=1e5)
CASES["sigmoid gate"] = Case(sigmoid_gate, [77, 77], rows(2), FP32)
for width, rotation in (
    (576, Rotation(64)),
    (3072, random_rotation(3072, 1024)),
    (4096, random_rotation(4096, 4096)),
):
    CASES[f"swiglu + hadamard {rotation.block}"] = Case(
        lambda gate, up, rotation=rotation: rotated(swiglu(gate, up), rotation), [width] * 2, rows(1), FP32
    )

# Three sequences in a step for four; chunks that end anywhere; decodes beside prefills.
RAGGED = [
    ([], [chunk(0, 70), chunk(3, 1), chunk(1, 2), chunk(2, 64)]),
    ([chunk(2, 1, 64), chunk(3, 1, 1), chunk(4)], [chunk(0, 131, 70), chunk(1, 1, 2)]),
    ([chunk(0, 1, 201), chunk(1, 1, 3), chunk(4, 1, 1)], []),
]
SHORT = [([], [chunk(0, 5)]), ([chunk(0, 1, 5)], [])]
CROWD = [([], [chunk(slot, 1 + slot % 2) for slot in range(16)])]


def attention(heads, kv_heads, dim, pairs, steps, *, llama, make_input=lambda index, x: x):
    norms = () if llama else (random_gain(dim, 1), random_gain(dim, 2))
    op = Attention(heads, kv_heads, dim, Rope(1e4 ** -(torch.arange(pairs) / pairs), adjacent=llama), *norms)
    return Case(
        lambda *qkv: attend(op, *qkv), [heads * dim, kv_heads * dim, kv_heads * dim], steps, FP16, make_input
    )


def far_below_zero(index, x):
    """Every score is exactly -80,000."""
    if index < 2:
        x.zero_()[:, 2] = (800, -800)[index]
    return x


CASES["attention, llama"] = attention(6, 2, 64, 32, RAGGED, llama=True)
CASES["attention, qwen35"] = attention(2, 1, 256, 32, RAGGED, llama=False)
CASES["attention, heads of 80"] = attention(2, 2, 80, 20, SHORT, llama=False)
CASES["attention, 16 chunks"] = attention(1, 1, 64, 32, CROWD, llama=True)
CASES["attention, low scores"] = attention(1, 1, 64, 1, SHORT, llama=True, make_input=far_below_zero)


def delta(key_heads, value_heads, dim, steps, *, rate=0.2, tolerance=FP16, make_input=lambda index, x: x):
    channels = (2 * key_heads + value_heads) * dim
    rates = -rate * normal(value_heads).exp()
    op = GatedDelta(
        key_heads, value_heads, dim, normal(4, channels) / 2, rates, normal(value_heads, seed=3), 1e-6
    )
    return Case(
        lambda *xs: gated_delta(op, *xs), [channels, value_heads, value_heads], steps, tolerance, make_input
    )


def one_key_written_hard(index, x):
    """The worst case for the triangular solve: every entry under the diagonal is near 1."""
    x[:, :64] = x[0, :64].clone() + (6 if index == 2 else 0)
    return x


MOVED = [
    ([], [chunk(0, 5)]),
    ([], [chunk(0, 2, 5, write_slot=1)]),
    ([chunk(1, 1, 7, write_slot=2)], []),
    ([chunk(2, 1, 8), chunk(0, 1, 5)], []),
]
CASES["delta"] = delta(2, 4, 32, RAGGED)
CASES["delta, heads of 128"] = delta(1, 1, 128, RAGGED)
CASES["delta, between slots"] = delta(1, 2, 32, MOVED)
CASES["delta, steep decay"] = delta(1, 2, 32, rows(66), rate=30)
# Here 64 terms cancel, so even the exact inverse, rounded to fp16, is 1% off.
CASES["delta, one key"] = delta(
    1, 1, 32, rows(130), rate=1e-4, tolerance=2e-2, make_input=one_key_written_hard
)
