import pytest
import torch
from torch.nn.functional import pad

import ringlet
from ringlet import ops
from ringlet.backends.common.targets import TARGETS
from ringlet.backends.reference import library
from ringlet.backends.registry import backend_of, standing_in
from ringlet.check.harness.case import FP16, INT8, relative_error
from ringlet.check.harness.inputs import normal, random_matrix, random_rotation
from ringlet.quant import TYPES
from tests.support.engines import configured, imitating
from tests.support.library import TOLERANCES, error, every_dtype, exact


def random_weight(name, rows, width, place, rotation=None):
    """And its values, still rotated."""
    (packed,) = random_matrix(name, rows, width).pieces
    weight = ringlet.PackedTensor.from_blocks(packed.type, packed.blocks, rotation, place)
    return weight, exact(packed.dequantize())


def rounding(place, tokens):
    """The tolerance of the operand that packed weights meet."""
    backend = backend_of(place)
    return INT8 if not backend.info.is_accelerator or tokens <= backend.device.target.dp4a_max_batch else FP16


FURTHER_TYPES = [
    pytest.param(name, marks=pytest.mark.targets) for name in ("F32", "BF16", "Q8_0", "Q4_0", "Q6_K", "PQ2_0")
]


@pytest.mark.parametrize("name", ["F16", "Q4_K", "Q2_0", *FURTHER_TYPES])
def test_values_and_gradients(name, place):
    weight, values = random_weight(name, 21, 256, place)
    x, grad = normal(2, 3, 256).to(place).requires_grad_(), normal(2, 3, 21, seed=1)
    y = ops.matmul(x, weight)
    y.backward(grad.to(place))
    assert error(y, exact(x) @ values.T) < (FP16 if TYPES[name].dtype else rounding(place, 6))
    assert error(x.grad, exact(grad) @ values) < FP16
    assert error(ops.matmul(x[0, 0], weight), exact(x[0, 0]) @ values.T) < INT8


@every_dtype
@pytest.mark.parametrize("rows", [1, 5])
def test_a_rotated_weight_takes_ordinary_strided_inputs(rows, dtype, place):
    rotation = random_rotation(384, 128, regroup=(2, 6))
    weight, values = random_weight("Q4_0", 9, 384, place, rotation)
    unrotated = rotation.forward(torch.eye(384, dtype=torch.float64)) @ values.T
    x, grad = normal(rows, 500).to(place, dtype)[:, 3:387].requires_grad_(), normal(rows, 9, seed=1)
    y = ops.matmul(x, weight)
    y.backward(grad.to(y))
    tolerance = max(TOLERANCES[dtype], FP16)
    assert y.dtype == dtype and error(y, exact(x) @ unrotated) < max(tolerance, rounding(place, rows))
    assert error(x.grad, exact(grad) @ unrotated.T) < tolerance
    assert error(weight.dequantize(), unrotated.T) < 1e-5


@pytest.mark.parametrize("rows", [1, 20])
def test_activations_past_fp16(rows, place):
    (weight, values), x = random_weight("Q8_0", 9, 96, place), 3000 + normal(rows, 96)
    x[:, 5] = 1e5
    assert error(ops.matmul(x.to(place), weight), exact(x) @ values.T) < rounding(place, rows)


def test_odd_lengths_with_ragged_rows(place):
    """NaN surrounds the input, so a read past a row or past the last token shows."""
    (weight, values), x = random_weight("Q4_0", 5, 32, place), normal(130, 32)
    # The interpreter is slow, so it takes only the edges of the tiles.
    interpreted = backend_of(place).info.name == "interpreter"
    for tokens in (1, 2, 5, 15, 16, 17, 33, 65, 129) if interpreted else range(1, 131):
        held = pad(x[:tokens], (0, 16, 0, 1), value=torch.nan).to(place)
        y = ops.matmul(held[:tokens, :32], weight)
        assert relative_error(y, exact(x[:tokens]) @ values.T) < rounding(place, tokens), tokens


@pytest.mark.parametrize("width", [1, 7, 8, 9])
def test_narrow_float_weights(width, place):
    (weight, values), x = random_weight("F16", 5, width, place), normal(3, width)
    assert error(ops.matmul(x.to(place), weight), exact(x) @ values.T) < FP16


def test_tokens_and_weights_in_slices(place, monkeypatch):
    monkeypatch.setattr(library, "MAX_TOKENS", 6)
    monkeypatch.setattr(library, "SLICE_WEIGHTS", 4 * 64)
    (weight, values), x = random_weight("Q4_0", 9, 64, place), normal(11, 64).to(place).requires_grad_()
    y = ops.matmul(x, weight)
    y.sum().backward()
    assert error(y, exact(x) @ values.T) < rounding(place, 5)
    assert error(x.grad, values.sum(0).expand(11, 64)) < FP16


@pytest.mark.parametrize("target, setting, method", [("sm_90", "blas", "BLAS"), ("sm_75", "auto", "dp4a")])
def test_the_engines_policy_chooses(target, setting, method, kernel_backend, capsys):
    device = configured(imitating(kernel_backend, TARGETS[target]), matmul=setting, trace=True)
    with standing_in(device):
        (weight, values), x = random_weight("Q4_K", 9, 256, device.device.place), normal(3, 256)
        assert error(ops.matmul(x.to(device.device.place), weight), exact(x) @ values.T) < INT8
    assert method in capsys.readouterr().err
