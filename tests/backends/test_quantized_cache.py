"""The engine's attention over every type of key and value."""

import itertools

import pytest
import torch

from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.harness.case import relative_error
from ringlet.check.harness.inputs import chunk
from ringlet.check.harness.step_case import StepCase
from ringlet.check.trial import attempt
from ringlet.graph.ops.attention import Attention, Rope
from ringlet.graph.trace import apply
from ringlet.quant.cache_types import CACHE_TYPES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAMES = list(CACHE_TYPES)
# The interpreter is slow, and the cases of `ringlet check` meet each type once as keys and once as values.
PAIRS = list(itertools.product(NAMES, NAMES)) if torch.cuda.is_available() else [("f32", "f32")]


def attention(key_type, value_type, dim, make_input=lambda index, x: x):
    rope = Rope(dim, (1e4 ** -(torch.arange(16) / 16)).numpy(), adjacent=False)
    op = Attention("kv", 2, 1, dim, key_type=key_type, value_type=value_type, rope=rope)
    steps = [([], [chunk(0, 17)]), ([chunk(0, 1, 17)], [chunk(1, 3)])]
    return StepCase(lambda *qkv: apply(op, *qkv), [2 * dim, dim, dim], steps, make_input)


@pytest.mark.parametrize(
    ("key_type", "value_type", "dim"), [*((*pair, 128) for pair in PAIRS), ("q5_1", "q5_0", 96)]
)
def test_kernels_agree_with_the_reference(key_type, value_type, dim, kernel_backend):
    tolerance = 2e-2 if "bf16" in (key_type, value_type) else 3e-3
    assert attempt(attention(key_type, value_type, dim), kernel_backend).error < tolerance


@pytest.mark.parametrize("dim", [96, 128])
def test_the_cpu_agrees_with_the_reference_in_every_pair(dim, cpu_backend):
    for pair in itertools.product(NAMES, NAMES):
        assert attempt(attention(*pair, dim), cpu_backend).error < (2e-2 if "bf16" in pair else 3e-3), pair


def test_the_same_kernels_serve_every_pair(kernel_backend):
    """None is handed to PyTorch, and none is unpacked to memory first."""
    for pair in itertools.product(NAMES, NAMES):
        served = [launch.name for launch in attention(*pair, 96).launches(kernel_backend)]
        assert served == [
            "rope_and_append",
            "attend_prefill",
            "rope_and_append",
            "attend_decode",
            "merge_splits",
            "attend_short",
            "merge_splits",
        ]


def test_the_rotation_is_undone_and_tames_outliers():
    def with_outliers(index, x):
        x[:, 40::32] *= (0, 30, 1)[index]
        return x

    def loss(name, dim):
        exact, rounded = (attention(t, t, dim, with_outliers).run(REFERENCE) for t in ("f32", name))
        return relative_error(rounded, exact)

    assert loss("q8_0", 128) < 0.05
    assert loss("q4_0", 128) < loss("q4_0", 96)  # which is not rotated
