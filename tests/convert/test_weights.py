"""What `convert` reads, writes and refuses. tests/models checks that the result computes the same logits."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from ringlet.convert import FILE_TYPES, convert, pipeline
from ringlet.errors import InputError, ModelError
from ringlet.quant.quantizers import quantize
from ringlet.weights import WeightFile
from tests.support.checkpoints import save_checkpoint, tiny_model, update_json, update_tensors

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def saved_llama(tmp_path_factory):
    return save_checkpoint(tiny_model("llama"), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def llama(saved_llama, tmp_path):
    """A copy of the checkpoint, which the test may damage."""
    return shutil.copytree(saved_llama, tmp_path / "llama")


@pytest.fixture(scope="module")
def qwen35_bf16(tmp_path_factory):
    model = tiny_model("qwen35").bfloat16()
    return model, save_checkpoint(model, tmp_path_factory.mktemp("qwen35"))


def converted(folder, type="F32", rotate=None):
    convert(folder, folder / "out.gguf", type=type, rotate=rotate)
    return folder / "out.gguf"


def assert_refused(folder, cause, error=ModelError, **options):
    before = set(folder.iterdir())
    with pytest.raises(error, match=cause) as caught:
        converted(folder, **options)
    assert "\n" not in str(caught.value)
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize("kind", [kind for kind in FILE_TYPES if "_K" not in kind])
def test_matrices_get_the_type_and_the_rest_stay_exact(qwen35_bf16, tmp_path, kind):
    model, folder = qwen35_bf16
    convert(folder, tmp_path / "out.gguf", type=kind)
    file = WeightFile(tmp_path / "out.gguf")
    for name, shape in file.shapes.items():
        exact = len(shape) == 1 or name.split(".")[-2] in ("ssm_conv1d", "ssm_alpha", "ssm_beta")
        assert file.packed(name).type.name == ("F32" if exact else kind)
    expected = quantize(model.get_parameter(DOWN), kind)
    assert np.array_equal(file.packed("blk.1.ffn_down.weight").blocks, expected.blocks)
    assert torch.equal(
        torch.tensor(file.packed("output_norm.weight").dequantize())[0], model.model.norm.weight.float() + 1
    )


def test_a_width_that_the_type_cannot_hold_stays_f16(tmp_path, capsys):
    file = WeightFile(converted(save_checkpoint(tiny_model("llama", intermediate_size=80), tmp_path), "Q4_0"))
    assert [file.packed(f"blk.0.ffn_{part}.weight").type.name for part in ("up", "down")] == ["Q4_0", "F16"]
    assert "2 matrices take F16" in capsys.readouterr().err


def test_shards_and_chunks_change_nothing(llama, tmp_path, monkeypatch):
    whole = converted(llama, "Q8_0", rotate=64).read_bytes()
    sharded = save_checkpoint(tiny_model("llama"), tmp_path / "sharded", max_shard_size="500KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    monkeypatch.setattr(pipeline, "CHUNK_WEIGHTS", 7000)
    assert converted(sharded, "Q8_0", rotate=64).read_bytes() == whole


def test_a_multimodal_checkpoint_gives_its_language_model(tmp_path, capsys):
    text = tiny_model("qwen35")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    both = transformers.Qwen3_5ForConditionalGeneration(config)
    both.model.language_model, both.lm_head = text.model, text.lm_head
    folder = save_checkpoint(both, tmp_path / "both")
    update_tensors(folder, {"mtp.fc.weight": torch.ones(128, 256)})
    assert converted(folder).read_bytes() == converted(save_checkpoint(text, tmp_path / "text")).read_bytes()
    assert capsys.readouterr().err.count("only part of its MTP block") == 1


@pytest.mark.parametrize("name", ["full_attention", "indexed_attention", "qwen_sparse_attention"])
def test_each_name_of_qwen4exps_attention_layers_is_read(tmp_path, name):
    folder = save_checkpoint(tiny_model("qwen4exp"), tmp_path)
    expected = converted(folder).read_bytes()
    update_json(folder / "config.json", layer_types=[*["linear_attention"] * 3, name])
    assert converted(folder).read_bytes() == expected


def test_a_published_gemma3_gives_its_language_model(tmp_path):
    """Those are multimodal, with an older config that leaves out what is usual."""
    folder = save_checkpoint(tiny_model("gemma3"), tmp_path)
    expected = converted(folder).read_bytes()
    text = json.loads((folder / "config.json").read_text())
    for key in "rope_parameters", "layer_types", "rms_norm_eps", "hidden_activation", "tie_word_embeddings":
        del text[key]
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 500.0}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    own = load_file(folder / "model.safetensors")
    moved = dict.fromkeys(own) | {f"language_model.{name}": tensor for name, tensor in own.items()}
    update_tensors(folder, moved | {"vision_tower.vision_model.post_layernorm.bias": torch.ones(8)})
    assert converted(folder).read_bytes() == expected


def test_a_gemma3_whose_scores_gguf_cannot_scale(tmp_path):
    update_json(
        save_checkpoint(tiny_model("gemma3-capped"), tmp_path) / "config.json", query_pre_attn_scalar=9
    )
    assert_refused(tmp_path, "query_pre_attn_scalar is 9")


def test_a_window_that_gguf_drops_is_noted(llama, capsys):
    update_json(llama / "config.json", model_type="mistral", sliding_window=100)
    converted(llama)
    assert "results differ past 100 tokens" in capsys.readouterr().err


def test_an_older_config_gives_the_same_file(tmp_path):
    folder = save_checkpoint(tiny_model("llama3"), tmp_path)
    expected = converted(folder).read_bytes()
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta = int(rope.pop("rope_theta"))
    update_json(folder / "config.json", rope_parameters=None, rope_theta=theta, rope_scaling=rope)
    assert converted(folder).read_bytes() == expected


def test_a_tied_output_is_dropped_only_if_it_is_a_copy(llama):
    update_json(llama / "config.json", tie_word_embeddings=True)
    assert "output.weight" in WeightFile(converted(llama)).shapes
    update_tensors(llama, {"lm_head.weight": tiny_model("llama").model.embed_tokens.weight.data})
    file = WeightFile(converted(llama, rotate=32))
    assert "output.weight" not in file.shapes
    assert file.metadata["prism.hadamard.version"] == 2


def test_a_folded_matrix_gives_the_same_product(llama):
    file, name = WeightFile(converted(llama, rotate=64)), "blk.1.ffn_down.weight"
    original, folded = tiny_model("llama").get_parameter(DOWN), torch.tensor(file.packed(name).dequantize())
    x = torch.randn(320, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(folded @ file.rotation(name).forward(x), original @ x)
    assert not torch.allclose(folded, original, atol=0.01)


@pytest.mark.parametrize("block", [0, -64, 48, 128])
def test_a_block_that_does_not_fit(llama, block):
    assert_refused(llama, r"\(128, 256, 320\); choose one of 2, 4, 8, 16, 32, 64\.", InputError, rotate=block)


def test_an_unknown_type(llama):
    assert_refused(llama, "cannot convert to Q4_K; choose one of F32", InputError, type="Q4_K")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE scaling 'longrope'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "truncate": False}}, "YaRN with truncate"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0}}, "factor is 0"),
        ({"quantization_config": {"bits": 4}}, "quantized already"),
        ({"hidden_size": None}, "config.json lacks hidden_size"),
        ({"hidden_size": "128"}, "hidden_size, which must be an integer"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"intermediate_size": 64}, r"gate_proj.weight of shape \(64, 128\)"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
    ],
)
def test_a_config_that_cannot_be_honoured(llama, changes, cause):
    update_json(llama / "config.json", **changes)
    assert_refused(llama, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": ["linear_attention", *["full_attention"] * 3]}, "evenly spaced"),
        ({"linear_value_head_dim": 64}, "one size for linear key and value heads"),
        ({"linear_num_key_heads": 4}, "6 value heads cannot share 4 key heads"),
    ],
)
def test_a_delta_net_that_cannot_be_described(tmp_path, changes, cause):
    update_json(save_checkpoint(tiny_model("qwen35"), tmp_path) / "config.json", **changes)
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lm_head.weight": None}, "should have lm_head.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(256)}, "q_proj.bias"),
        ({DOWN: torch.ones(128, 320, dtype=torch.int8)}, "as int8"),
    ],
)
def test_tensors_that_do_not_match(llama, changes, cause):
    update_tensors(llama, changes)
    assert_refused(llama, cause)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_truncated_or_missing_file(llama, name):
    (llama / name).write_bytes((llama / name).read_bytes()[:-20])
    assert_refused(llama, f"Cannot read .*{name}")
    (llama / name).unlink()
    assert_refused(llama, f"has no {name}")
