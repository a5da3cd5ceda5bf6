"""The files that the release saved open whole, with the values that they had."""

import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file

import ringlet
from tests.promises.surface import DATA
from tests.support.library import error
from tests.support.model_files import PROMPT, mean_kl
from tests.support.mutations import assert_mutants_fail

EXPECTED = load_file(DATA / "expected.safetensors")
MATMUL_TOLERANCE = 0.015  # The kernels round their input to int8.


@pytest.mark.parametrize(
    ("name", "type", "block"),
    [("plain", "Q4_0", None), ("rotated", "Q8_0", 32), ("regrouped", "Q8_0", 64), ("keys", "Q8_0", None)],
)
def test_a_pickled_tensor_opens(name, type, block):
    tensor, values = pickle.loads((DATA / f"{name}.pickle").read_bytes()), EXPECTED[f"{name}.values"]
    assert isinstance(tensor, ringlet.PackedTensor)
    assert (tensor.type.name, tensor.shape, tensor.dtype) == (type, values.shape, torch.uint8)
    assert (tensor.device, tensor.rotation and tensor.rotation.block) == (torch.device("cpu"), block)
    assert torch.equal(tensor.blocks, EXPECTED[f"{name}.blocks"]) and tensor.nbytes >= tensor.blocks.nbytes
    assert error(tensor.dequantize(), values) < 1e-6
    assert error(pickle.loads(pickle.dumps(tensor.to("cpu"))).dequantize(), values) < 1e-6


@pytest.mark.parametrize("name", ["plain", "rotated", "regrouped"])
def test_a_state_dict_loads_and_is_saved_again_unchanged(name):
    """The layer starts with other weights of another type, so all that it computes comes from the file."""
    saved, x, y = load_file(DATA / f"{name}.safetensors"), EXPECTED[f"{name}.x"], EXPECTED[f"{name}.y"]
    layer = ringlet.nn.QuantLinear.from_linear(
        torch.nn.Linear(x.shape[1], y.shape[1], "bias" in saved), "f16"
    )
    layer.load_state_dict(dict(saved), strict=True)
    assert (layer.in_features, layer.out_features) == (x.shape[1], y.shape[1])
    assert error(layer(x), y) < MATMUL_TOLERANCE
    torch.testing.assert_close(dict(layer.state_dict()), saved, rtol=0, atol=0)


def test_a_pickled_layer_opens():
    layer = torch.load(DATA / "layer.pt", weights_only=False)
    assert isinstance(layer, ringlet.nn.QuantLinear) and layer.weight_scale == 0.25
    assert error(layer(EXPECTED["rotated.x"]), EXPECTED["rotated.y"]) < MATMUL_TOLERANCE


def test_a_converted_model_opens(tmp_path):
    def logits(path):
        with ringlet.load(path, device="cpu", context=64) as model:
            return model.logits(PROMPT[:16])

    path, limit = shutil.copyfile(DATA / "model.gguf", tmp_path / "model.gguf"), 3.5e-3
    assert mean_kl(EXPECTED["logits"], logits(path)) < limit
    assert_mutants_fail(path, EXPECTED["logits"], logits, limit)
    assert ringlet.load_tokenizer(path).encode("<|im_start|>the fox 🦊<think>") == EXPECTED["ids"].tolist()
    weight = ringlet.nn.load_linears(path)["blk.0.ssm_out.weight"].weight
    assert error(weight.dequantize(), EXPECTED["regrouped.values"]) < 1e-6
