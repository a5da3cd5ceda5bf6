"""Files that no converter of ours writes: a type for each tensor, and Ollama's keys."""

import itertools

import numpy as np
import pytest
import torch

from ringlet.errors import ModelError
from ringlet.gguf import PendingTensor, write_gguf
from ringlet.quant.quantizers import quantize
from ringlet.weights import WeightFile
from tests.support.model_files import (
    Converted,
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
