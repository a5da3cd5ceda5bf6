"""The ways in which a checkpoint may store its experts."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ringlet.convert import convert
from ringlet.errors import ModelError
from ringlet.weights import WeightFile
from tests.support.checkpoints import save_checkpoint, tiny_model, update_json
from tests.support.model_files import tensors_of


def converted(folder):
    convert(folder, folder / "model.gguf", type="F32")
    return folder / "model.gguf"


def assert_same_tensors(*folders):
    torch.testing.assert_close(*(tensors_of(converted(folder)) for folder in folders), rtol=0, atol=0)


def change_tensors(folder, changes):
    """None removes one."""
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()} | changes
    kept = {name: x.contiguous() for name, x in tensors.items() if x is not None}
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize("name", ["mixtral", "qwen35moe"])
def test_experts_apart_and_stacked_give_the_same_file(name, tmp_path):
    apart = save_checkpoint(tiny_model(name), tmp_path / "apart")
    stacked = save_checkpoint(tiny_model(name), tmp_path / "stacked", save_original_format=False)
    names = ("".join(load_file(folder / "model.safetensors")) for folder in (apart, stacked))
    assert ["gate_up_proj" in some for some in names] == [False, True]
    assert_same_tensors(apart, stacked)


def test_mxfp4_experts_keep_their_type_and_their_values(tmp_path):
    model, generator = tiny_model("gpt-oss"), torch.Generator().manual_seed(0)
    packed, floats = (save_checkpoint(model, tmp_path / name) for name in ("packed", "floats"))
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            experts, width, rows = weight.shape
            codes = torch.randint(256, (experts, rows, width // 32, 16), generator=generator).byte()
            scales = torch.randint(118, 126, codes.shape[:-1], generator=generator).byte()
            change_tensors(packed, {name: None, f"{name}_blocks": codes, f"{name}_scales": scales})
            change_tensors(floats, {name: convert_moe_packed_tensors(codes, scales)})
    update_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_same_tensors(packed, floats)
    assert WeightFile(packed / "model.gguf").types["blk.1.ffn_up_exps.weight"].name == "MXFP4"

    change_tensors(packed, {"model.layers.1.mlp.experts.down_proj_scales": None})
    with pytest.raises(ModelError, match=r"lacks .*down_proj_scales"):
        converted(packed)


@pytest.mark.parametrize(
    ("expert", "named"), [(2, r"lacks .*experts\.2\.up_proj"), (5, r"has \(5, 64, 128\)")]
)
def test_a_missing_expert_is_refused(expert, named, tmp_path):
    folder = save_checkpoint(tiny_model("qwen3moe"), tmp_path)
    change_tensors(folder, {f"model.layers.1.mlp.experts.{expert}.up_proj.weight": None})
    with pytest.raises(ModelError, match=named):
        converted(folder)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3moe", "norm_topk_prob", False),
        ("gpt-oss", "swiglu_limit", 5.0),
        ("gpt-oss", "rope_parameters.truncate", True),
    ],
)
def test_what_gguf_cannot_say_is_refused(name, key, value, tmp_path):
    folder = save_checkpoint(tiny_model(name), tmp_path)
    update_json(folder / "config.json", **{key: value})
    with pytest.raises(ModelError, match=key.rpartition(".")[2]):
        converted(folder)
