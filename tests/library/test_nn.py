import copy

import pytest
import safetensors.torch
import torch

from ringlet.check.harness.inputs import normal
from ringlet.nn import QuantLinear, load_linears
from tests.support.checkpoints import tiny_model
from tests.support.library import error, exact, needs_gpu
from tests.support.model_files import Converted


def random_linear(seed=0):
    linear = torch.nn.Linear(64, 10)
    linear.load_state_dict({"weight": normal(10, 64, seed=seed) / 8, "bias": normal(10, seed=seed + 1)})
    return linear


def test_from_linear_keeps_the_bias_and_a_cast_keeps_the_blocks(place):
    linear, x = random_linear().to(place), normal(3, 64).to(place)
    layer = QuantLinear.from_linear(linear, "q8_0")
    blocks = layer.weight.blocks.clone()
    assert error(layer(x), linear(x)) < 0.01
    assert error(copy.deepcopy(layer).half()(x.half()), linear(x)) < 0.01
    assert torch.equal(layer.bfloat16().state_dict()["weight"], blocks) and blocks.shape == (10, 2 * 34)


@pytest.mark.parametrize("rotate", [None, 32])
def test_state_goes_through_safetensors_into_a_layer_of_another_type(rotate, place):
    saved = torch.nn.Sequential(QuantLinear.from_linear(random_linear().to(place), "q4_0", rotate=rotate))
    other = torch.nn.Sequential(QuantLinear.from_linear(random_linear(5).to(place), "q8_0", rotate=64))
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(saved.state_dict())))
    x = normal(3, 64).to(place)
    assert torch.equal(other(x), saved(x))


def test_a_wrong_state_is_refused():
    layer = QuantLinear.from_linear(random_linear(), "q4_0")
    state = layer.state_dict()
    with pytest.raises(RuntimeError, match=r"`weight` must be torch\.uint8"):
        layer.load_state_dict(random_linear().state_dict())
    with pytest.raises(RuntimeError, match="`weight` must have the shape"):
        layer.load_state_dict(state | {"weight": state["weight"][:5]})
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight"'):
        layer.load_state_dict({"bias": state["bias"]})


@needs_gpu
def test_moving_repacks_and_comes_back_unchanged():
    layer, x = QuantLinear.from_linear(random_linear(), "q4_0", rotate=32), normal(3, 64)
    blocks, wanted = layer.weight.blocks.clone(), layer(x)
    assert error(layer.cuda()(x.cuda()), wanted) < 3e-3
    assert torch.equal(layer.cpu().weight.blocks, blocks)


def test_a_rotated_file_gives_the_checkpoints_own_layers(tmp_path):
    layers, model = load_linears(Converted("qwen35", "Q8_0", rotate=64).write(tmp_path)), tiny_model("qwen35")
    assert "blk.0.attn_norm.weight" not in layers
    x = normal(3, 128)
    for name, linear in (
        ("blk.1.ffn_up.weight", model.model.layers[1].mlp.up_proj),
        ("output.weight", model.lm_head),
    ):
        assert layers[name].weight.rotation and error(layers[name](x), linear(x)) < 0.01
    assert error(layers["token_embd.weight"].weight.dequantize(), model.model.embed_tokens.weight) < 0.01


def test_a_lora_trains_as_it_does_over_the_unpacked_weights(place):
    peft = pytest.importorskip("peft")
    tokens = torch.arange(12, device=place)[None]

    def losses(packed):
        torch.manual_seed(0)
        model = tiny_model("llama", num_hidden_layers=1, intermediate_size=64).to(place)
        mlp = model.model.layers[0].mlp
        for name in ("up_proj", "down_proj"):
            layer = QuantLinear.from_linear(getattr(mlp, name), "q4_0")
            getattr(mlp, name).weight.data = layer.weight.dequantize()
            if packed:
                setattr(mlp, name, layer)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["up_proj", "down_proj"]))
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
        for _ in range(5):
            loss = model(tokens, labels=tokens).loss
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            yield exact(loss)

    ours, theirs = (torch.stack(list(losses(packed))) for packed in (True, False))
    assert ours[-1] < 0.9 * ours[0]
    assert error(ours, theirs) < 3e-3
