import numpy as np
import pytest

from benchmarks import synth_gguf
from ringlet.backends.base import Bucket
from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.harness.inputs import random_gain, random_matrix, random_rotation
from ringlet.config import FUSION_RULES, EngineConfig
from ringlet.explain import list_launches
from ringlet.gguf import PendingTensor
from ringlet.graph.fusion import HEADS_DIFFER, READ_ELSEWHERE, RULES, fuse
from ringlet.graph.trace import linear, norm, swiglu, trace
from ringlet.models import open_model
from ringlet.weights import WeightFile
from tests.support.engines import absent_gpu, new_plan
from tests.support.model_files import rewritten

ROTATED = "hadamard 256 + packed operand"
FEED_FORWARD = [
    (f"add + norm -> {ROTATED}", "add_rms_norm"),
    ("matmul Q2_0 [1024, 256]", "packed_gemv"),
    (f"swiglu -> {ROTATED}", "elementwise"),
    ("matmul Q2_0 [256, 512]", "packed_gemv"),
    ("add", "elementwise"),
]
DELTA_NET = [
    (f"norm -> float operand | {ROTATED}", "add_rms_norm"),
    ("matmul BF16 [12, 256] | matmul Q2_0 [2048, 256]", "horizontally_fused"),
    ("DeltaRule", "delta_step"),
    (f"head norm + swiglu -> regroup + {ROTATED}", "elementwise"),
    ("matmul Q2_0 [256, 768]", "packed_gemv"),
]
ATTENTION = [
    (f"norm -> {ROTATED}", "add_rms_norm"),
    ("matmul Q2_0 [1536, 256]", "packed_gemv"),
    ("Attention", "rope_and_append attend_decode merge_splits"),
    (f"sigmoid_gate -> {ROTATED}", "elementwise"),
    ("matmul Q2_0 [256, 512]", "packed_gemv"),
]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rules") / "model.gguf"
    synth_gguf.write(path, synth_gguf.SHAPES["qwen35-tiny"], "Q2_0", 256, seed=0)
    return WeightFile(path)


@pytest.mark.parametrize(("layer", "mixer"), [(0, DELTA_NET), (3, ATTENTION)])
def test_a_rotated_qwen35_layer_has_one_launch_between_matmuls(file, layer, mixer):
    pytest.importorskip("triton")
    model = open_model(file)
    graph = fuse(trace(lambda x: model.layers(x, range(layer, layer + 1)), model.width))
    launches = list_launches(graph, Bucket(1, 0), absent_gpu("sm_90"))
    assert [(work, " ".join(kernels)) for work, kernels in launches] == mixer + FEED_FORWARD


def test_each_rule_has_a_switch(file, tmp_path):
    bias = PendingTensor("blk.3.attn_v.bias", (256,), 0, 1024, [np.ones(256, "f4")])
    file = WeightFile(rewritten(file.path, tmp_path / "biased.gguf", {}, [bias]))

    def count_ops(no_fuse):
        return len(new_plan(file, REFERENCE.configured(EngineConfig.parse(no_fuse=no_fuse))).ops)

    assert (*RULES, "horizontal") == FUSION_RULES
    assert all(count_ops([]) < count_ops([name]) < count_ops("all") for name in RULES)
    assert count_ops("all") == len(new_plan(file, REFERENCE.unfused()).ops)


def matrix(type_name="Q4_0", regroup=None):
    return random_matrix(type_name, 128, 128, regroup and random_rotation(128, 64, regroup))


@pytest.mark.parametrize(
    ("function", "work", "reason"),
    [
        (
            lambda a, b: linear(a, matrix()) + linear(a, matrix("Q8_0")),
            "matmul Q8_0 [128, 128]",
            "other types",
        ),
        (lambda a, b: linear(swiglu(a, b), matrix()) + swiglu(a, b), "packed operand", READ_ELSEWHERE),
        (lambda a, b: swiglu(a, heads := norm(b, random_gain(32))) + heads, "swiglu", READ_ELSEWHERE),
        (
            lambda a, b: linear(norm(a, random_gain(128)), matrix(regroup=(2, 4))),
            "regroup + hadamard 64 + packed operand",
            "cannot regroup",
        ),
        (
            lambda a, b: linear(swiglu(a, norm(b, random_gain(64))), matrix(regroup=(2, 4))),
            "regroup + hadamard 64 + packed operand",
            HEADS_DIFFER,
        ),
    ],
)
def test_a_rule_that_declines_says_why(function, work, reason):
    graph = fuse(trace(function, 128, 128))
    (node,) = (node for node in graph.schedule() if str(node) == work)
    (verdict,) = filter(None, (rule(graph, node) for rule in RULES.values()))
    assert reason in verdict
