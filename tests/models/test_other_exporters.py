"""Files that no converter of ours writes: a type for each tensor, and Ollama's keys."""

import itertools

import numpy as np
import pytest
import torch

import ringlet
from ringlet.errors import ModelError
from ringlet.gguf import PendingTensor, write_gguf
from ringlet.quant.quantizers import quantize
from ringlet.text import Tokenizer
from ringlet.weights import WeightFile
from tests.support.model_files import (
    PROMPT,
    Converted,
    mean_kl,
    reference_logits,
    relative_error,
    rewritten,
    tensors_of,
    write_floats,
)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Converted("qwen35").write(tmp_path_factory.mktemp("exporters"))


def test_neighbours_in_a_fused_projection_keep_their_own_types(plain, tmp_path):
    file, kinds = WeightFile(plain), itertools.cycle(["Q8_0", "BF16", "Q4_0", "F32"])
    mixed, widened = [], []
    for name, shape in file.shapes.items():
        kind = next(kinds) if len(shape) == 2 and shape[-1] % 32 == 0 else "F32"
        packed = quantize(torch.tensor(file.packed(name).dequantize()), kind)
        values = packed.dequantize()
        mixed.append(PendingTensor(name, shape, packed.type.id, packed.nbytes, [packed.blocks.numpy()]))
        widened.append(PendingTensor(name, shape, 0, values.nbytes, [values.numpy()]))
    write_gguf(tmp_path / "mixed.gguf", file.metadata, mixed)
    write_gguf(tmp_path / "widened.gguf", file.metadata, widened)
    logits = (reference_logits(tmp_path / name) for name in ("widened.gguf", "mixed.gguf"))
    assert relative_error(*logits) < 1e-4


def test_ollamas_qwen35(plain, tmp_path):
    """Its list of KV heads says which layers are recurrent, whatever the interval."""
    metadata = dict(WeightFile(plain).metadata)
    metadata["qwen35.rope.dimension_sections"] = metadata["qwen35.rope.dimension_sections"][:3]
    metadata["qwen35.attention.head_count_kv"] = np.array([0, 0, 0, 2], np.uint32)
    metadata["qwen35.full_attention_interval"] = 2
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): x for name, x in tensors_of(plain).items()}
    tensors |= {"v.pos_embed.weight": torch.ones(8), "mtp.fc.weight": torch.ones(8)}
    assert torch.equal(
        reference_logits(write_floats(tmp_path / "ollama", metadata, tensors)), reference_logits(plain)
    )


def test_ollamas_gemma3(tmp_path):
    usual = Converted("gemma3").write(tmp_path)
    omitted = "rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor"
    keys = dict.fromkeys([*omitted, "attention.layer_norm_rms_epsilon", "attention.sliding_window_pattern"])
    keys |= {"rope.local.freq_base": 500.0, "context_length": 131072}
    changed = rewritten(usual, tmp_path / "ollama", {f"gemma3.{key}": value for key, value in keys.items()})
    assert relative_error(reference_logits(usual), reference_logits(changed)) < 1e-5


@pytest.mark.parametrize(
    ("changes", "extra", "named"),
    [
        ({"qwen35.attention.head_count_kv": np.array([0, 1, 0, 2])}, [], "attention.head_count_kv"),
        ({"qwen35.ssm.v_head_reordered": False}, [], "ssm.v_head_reordered"),
        ({}, [PendingTensor("blk.0.ssm_norm.bias", (8,), 0, 32, [np.zeros(8, "f4")])], "ssm_norm.bias"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(plain, tmp_path, changes, extra, named):
    with pytest.raises(ModelError, match=named):
        reference_logits(rewritten(plain, tmp_path / "ollama", changes, extra))


@pytest.mark.parametrize(
    ("early", "on_kernels"),
    [(False, False), (True, False), pytest.param(True, True, marks=pytest.mark.targets)],
)
def test_ollamas_gptoss(tmp_path, capsys, early, on_kernels):
    """Its experts interleave gate and up rows. Early files also keep MXFP4's codes in their own order."""
    source, rng = Converted("gpt-oss").write(tmp_path), np.random.RandomState(0)
    keys, tensors, usual, theirs = WeightFile(source).metadata, tensors_of(source), [], []

    def pending(name, x, early=False):
        if x.dtype != torch.uint8:
            return PendingTensor(name, tuple(x.shape), 0, x.nbytes, [x.numpy()])
        codes = x.reshape(-1, 32).numpy()
        low, high = (codes[:, ::2], codes[:, 1::2]) if early else (codes[:, :16], codes[:, 16:])
        blocks = np.hstack([np.full((len(codes), 1), 122, np.uint8), low | high << 4])
        return PendingTensor(name, tuple(x.shape), 4 if early else 39, blocks.nbytes, [blocks])

    for name in filter(lambda name: name.endswith("_exps.weight"), tensors):
        tensors[name] = torch.from_numpy(rng.randint(16, size=tensors[name].shape, dtype=np.uint8))
    for name, x in tensors.items():
        usual.append(pending(name, x))
        if "gate_exps" in name:
            both = torch.stack([x, tensors[name.replace("gate", "up")]], 2).flatten(1, 2)
            theirs.append(pending(name.replace("gate", "gate_up"), both, early))
        elif "up_exps" not in name:
            name = name.replace("attn_output", "attn_out").replace("post_attention_norm", "ffn_norm")
            theirs.append(pending(name.replace("sinks.weight", "sinks"), x, early))
    omitted = "rope.scaling.type", "expert_feed_forward_length", "ggml.pre"
    renamed = {key.replace("gpt-oss", "gptoss"): x for key, x in keys.items() if not key.endswith(omitted)}
    write_gguf(tmp_path / "usual", keys, usual)
    write_gguf(tmp_path / "ollama", renamed | {"general.architecture": "gptoss"}, theirs)

    expected = reference_logits(tmp_path / "usual")
    assert torch.equal(reference_logits(tmp_path / "ollama"), expected)
    assert "runs as 'gpt-oss'" in capsys.readouterr().err
    assert "gpt-4o" in str(Tokenizer(WeightFile(tmp_path / "ollama").metadata))
    if on_kernels:
        with ringlet.load(tmp_path / "ollama", device="cpu", context=128) as model:
            assert mean_kl(expected, model.logits(PROMPT)) < 1e-3
