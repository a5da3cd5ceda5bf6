"""The engine's attention over every type of key and value."""

import itertools

import pytest
import torch

from ringlet.check.case import relative_error
from ringlet.check.inputs import chunk
from ringlet.check.step_case import StepCase
from ringlet.check.trial import attempt
from ringlet.device import CPU
from ringlet.graph.trace import attend
from ringlet.ops.flash_attention import Attention, Rope
from ringlet.ops.flash_attention.cache_types import CACHE_TYPES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAMES = list(CACHE_TYPES)
# The interpreter is slow, and the cases of `ringlet check` meet each type once as keys and once as values.
PAIRS = list(itertools.product(NAMES, NAMES)) if torch.cuda.is_available() else [("f32", "f32")]


def attention(key_type, value_type, dim, make_input=lambda index, x: x):
    rope = Rope(1e4 ** -(torch.arange(16) / 16), adjacent=False)
    op = Attention(2, 1, dim, rope, None, None, key_type, value_type)
    steps = [([], [chunk(0, 17)]), ([chunk(0, 1, 17)], [chunk(1, 3)])]
    return StepCase(lambda *qkv: attend(op, *qkv), [2 * dim, dim, dim], steps, make_input)


@pytest.mark.parametrize(
    ("key_type", "value_type", "dim"), [*((*pair, 128) for pair in PAIRS), ("q5_1", "q5_0", 96)]
)
def test_kernels_agree_with_the_reference(key_type, value_type, dim, kernel_device):
    tolerance = 2e-2 if "bf16" in (key_type, value_type) else 3e-3
    assert attempt(attention(key_type, value_type, dim), kernel_device).error < tolerance


@pytest.mark.parametrize("dim", [96, 128])
def test_the_cpu_agrees_with_the_reference_in_every_pair(dim, cpu_device):
    for pair in itertools.product(NAMES, NAMES):
        assert attempt(attention(*pair, dim), cpu_device).error < (2e-2 if "bf16" in pair else 3e-3), pair


def test_the_same_kernels_serve_every_pair(kernel_device):
    """None is handed to PyTorch, and none is unpacked to memory first."""
    for pair in itertools.product(NAMES, NAMES):
        served = [launch.name for launch in attention(*pair, 96).launches(kernel_device)]
        assert served == [
            "rope_and_append",
            "attend_prefill",
            "rope_and_append",
            "attend_decode",
            "merge_slices",
            "attend_short",
            "merge_slices",
        ]


def test_the_rotation_is_undone_and_tames_outliers():
    def with_outliers(index, x):
        x[:, 40::32] *= (0, 30, 1)[index]
        return x

    def loss(name, dim):
        exact, rounded = (attention(t, t, dim, with_outliers).run(CPU) for t in ("f32", name))
        return relative_error(rounded, exact)

    assert loss("q8_0", 128) < 0.05
    assert loss("q4_0", 128) < loss("q4_0", 96)  # which is not rotated
