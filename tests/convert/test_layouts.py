"""Each way to save a checkpoint, and to spell its config, gives the model that `transformers` loads."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ringlet.convert import convert
from ringlet.convert.config import DEFAULTS, text_config
from ringlet.errors import ModelError
from ringlet.hub import locate_checkpoint
from tests.support.checkpoints import save_checkpoint, tiny_model, update_json, update_tensors
from tests.support.model_files import PROMPT, reference_logits, relative_error

SAFE, PICKLED = "model.safetensors", "pytorch_model.bin"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = save_checkpoint(tiny_model("llama-tied"), tmp_path_factory.mktemp("llama"))
    convert(folder, folder.parent / "clean.gguf", type="F32")
    return folder, (folder.parent / "clean.gguf").read_bytes()


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "llama")


def converted(folder):
    convert(locate_checkpoint(str(folder)), folder.parent / "out.gguf", type="F32")
    return folder.parent / "out.gguf"


def take_weights(folder):
    state = {name: tensor.clone() for name, tensor in load_file(folder / SAFE).items()}
    (folder / SAFE).unlink()
    return state


def write_index(folder, name, shards):
    (folder / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def beside_old_weights(folder):
    old = {name: -tensor for name, tensor in load_file(folder / SAFE).items()}
    shutil.copy(folder / SAFE, folder / "new")
    update_tensors(folder, old)
    (folder / SAFE).rename(folder / "old.safetensors")
    (folder / "new").rename(folder / SAFE)
    write_index(folder, SAFE, dict.fromkeys(old, "old.safetensors"))
    torch.save(old, folder / PICKLED)


def named_by_the_config(folder):
    beside_old_weights(folder)
    (folder / SAFE).rename(folder / "best.safetensors")
    (folder / "old.safetensors").rename(folder / SAFE)
    update_json(folder / "config.json", transformers_weights="best.safetensors")


def pickled(folder, **options):
    state = take_weights(folder)
    state["lm_head.weight"] = state["model.embed_tokens.weight"]
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
    torch.save(state, folder / PICKLED, **options)


def pickled_before_zip(folder):
    pickled(folder, _use_new_zipfile_serialization=False)


def pickled_shards_of_parameters(folder):
    state = {
        name: torch.nn.Parameter(x.double().t().contiguous().t()) for name, x in take_weights(folder).items()
    }
    shards = {name: f"part-{index % 2}.bin" for index, name in enumerate(state)}
    for shard in set(shards.values()):
        torch.save({name: x for name, x in state.items() if shards[name] == shard}, folder / shard)
    write_index(folder, PICKLED, shards)


def without_a_head(folder):
    state = load_file(folder / SAFE)
    update_tensors(
        folder, dict.fromkeys(state) | {name.removeprefix("model."): x for name, x in state.items()}
    )


def tied_under_the_heads_name(folder):
    table = load_file(folder / SAFE)["model.embed_tokens.weight"]
    update_tensors(folder, {"model.embed_tokens.weight": None, "lm_head.weight": table})


def with_a_value_head(folder):
    update_tensors(folder, {"v_head.summary.weight": torch.ones(1, 128)})


def edited_on_windows(folder):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    "layout",
    [
        beside_old_weights,
        named_by_the_config,
        pickled,
        pickled_before_zip,
        pickled_shards_of_parameters,
        without_a_head,
        tied_under_the_heads_name,
        with_a_value_head,
        edited_on_windows,
    ],
)
def test_a_layout_gives_the_same_file(saved, folder, layout):
    layout(folder)
    assert converted(folder).read_bytes() == saved[1]


def test_no_code_in_a_pickle_runs(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    torch.save(take_weights(folder) | {"extra": MakesAFolder()}, folder / PICKLED)
    with pytest.raises(ModelError, match="would run code"):
        converted(folder)
    assert not (folder / "made").exists()


def test_a_cut_pickle_is_named(folder):
    pickled(folder)
    os.truncate(folder / PICKLED, 5000)
    with pytest.raises(ModelError, match=f"Cannot read .*{PICKLED}"):
        converted(folder)


def test_a_shard_lies_in_the_checkpoints_folder(folder):
    (folder / SAFE).rename(folder / "a.safetensors")
    write_index(folder, SAFE, {"x": "../llama/a.safetensors"})
    with pytest.raises(ModelError, match="no file in its folder"):
        converted(folder)


@pytest.mark.parametrize("model_type", DEFAULTS)
def test_the_defaults_are_those_of_transformers(model_type):
    theirs, ours = transformers.AutoConfig.for_model(model_type), text_config({"model_type": model_type})
    for key in DEFAULTS[model_type].keys() - {"rope_theta", "rope_parameters", "partial_rotary_factor"}:
        assert ours[key] == getattr(theirs.per_layer_config[0] if "gemma4" in model_type else theirs, key), (
            key
        )
    rope = getattr(theirs, "rope_parameters", {})
    rope = rope.get("full_attention", rope)
    for key, usual in {"rope_theta": 1e4, "rope_type": "default", "factor": 1, "truncate": True}.items():
        assert ours["rope_parameters"].get(key, usual) == rope.get(key, usual), key


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("name", "dropped", "changes"),
    [
        ("mixtral", ["rope_parameters", "rms_norm_eps", "num_experts_per_tok"], {"norm_topk_prob": False}),
        ("gpt-oss", ["rope_parameters", "attention_bias"], {"hidden_act": "gelu"}),
        ("mistral", [], {"attention_bias": True, "hidden_act": "swish", "num_hidden_layers": 1}),
        ("llama-linear", [], {"rope_scaling": YARN, "original_max_position_embeddings": 32}),
        ("llama", [], {"rope_parameters": YARN | {"factor": None, "mscale": 3.0, "mscale_all_dim": 1.0}}),
        (
            "llama",
            ["rope_parameters"],
            {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "rope_theta": 50},
        ),
    ],
)
def test_a_config_means_what_it_means_to_transformers(tmp_path, name, dropped, changes):
    folder = save_checkpoint(tiny_model(name), tmp_path / name)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: x for k, x in config.items() if k not in dropped}))
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([PROMPT])).logits[0]
    assert relative_error(expected, reference_logits(converted(folder))) < 0.005
