"""An adapter that PEFT saved gives the logits that PEFT gives."""

import shutil

import peft
import pytest
import torch

from ringlet.backends.reference.backend import REFERENCE
from ringlet.convert import convert
from ringlet.errors import ModelError
from ringlet.hub import locate_model, open_adapters
from ringlet.weights import WeightFile
from tests.support.checkpoints import save_checkpoint, tiny_model, update_json
from tests.support.engines import logits_of, new_engine
from tests.support.model_files import FLOAT_TOLERANCE, PROMPT, Converted, reference_logits, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def train(name, folder, *, safe=True, **options):
    """Save a random adapter, and return the adapted model's logits."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(tiny_model(name), config).eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "lora_" in key:
                parameter.normal_(0, 0.05)
        model.save_pretrained(folder, safe_serialization=safe)
        return model(torch.tensor([PROMPT])).logits[0]


def adapted_logits(model, lora):
    return logits_of(new_engine(WeightFile(model, open_adapters(lora)), REFERENCE, context=128), PROMPT)


@pytest.mark.parametrize(
    ("name", "file", "options"),
    [
        (
            "llama",
            "",
            {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 30}},
        ),
        ("llama-tied", "adapter_model.safetensors", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("phi3", "adapter_model.bin", {"safe": False}),
        ("qwen35", "adapter_config.json", {}),
    ],
)
def test_the_folder_or_a_file_in_it(tmp_path, name, file, options):
    expected, model = train(name, tmp_path / "lora", **options), Converted(name).write(tmp_path)
    assert relative_error(expected, adapted_logits(model, tmp_path / "lora" / file)) < FLOAT_TOLERANCE
    assert relative_error(expected, adapted_logits(model, {tmp_path / "lora": 0})) > 0.05


def test_an_adapter_beside_the_weights_is_merged(tmp_path):
    expected = train("llama", tmp_path, target_modules=["embed_tokens", "q_proj", "down_proj"])
    convert(save_checkpoint(tiny_model("llama"), tmp_path), tmp_path / "out.gguf", type="F32")
    assert relative_error(expected, reference_logits(tmp_path / "out.gguf")) < FLOAT_TOLERANCE


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    train("llama", folder := tmp_path_factory.mktemp("lora"))
    return folder


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "has use_dora.*merge_and_unload"),
        ({"peft_type": "IA3"}, "'IA3', not a LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "also changes the model's weights"),
        ({"alpha_pattern": {"(": 1}}, "faulty alpha_pattern"),
    ],
)
def test_more_than_a_plain_lora_is_refused(saved, tmp_path, changes, cause):
    update_json(shutil.copytree(saved, tmp_path / "lora") / "adapter_config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        open_adapters(tmp_path / "lora")


def test_an_adapter_in_the_wrong_place(saved, tmp_path):
    with pytest.raises(ModelError, match=r"is an adapter.*--lora"):
        locate_model(saved)
    with pytest.raises(ModelError, match="use an adapter that was trained on this model"):
        adapted_logits(Converted("qwen2").write(tmp_path), saved)
