"""Files that no converter of ours writes: a type for each tensor, and Ollama's keys."""

import itertools

import numpy as np
import pytest
import torch

from ringlet.device import CPU
from ringlet.engine import Engine
from ringlet.errors import ModelError
from ringlet.gguf import PendingTensor, write_gguf
from ringlet.quant import quantize
from ringlet.weights import WeightFile
from tests.support.model_files import PACKED_TOLERANCE, PROMPT, Converted, mean_kl, rewritten


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Converted("qwen35").write(tmp_path_factory.mktemp("exporters"))


def logits(path):
    return Engine(WeightFile(path), CPU, context=128).logits(PROMPT)


def test_neighbours_in_a_fused_projection_keep_their_own_types(plain, tmp_path):
    file, kinds = WeightFile(plain), itertools.cycle(["Q8_0", "BF16", "Q4_0", "F32"])
    mixed, widened = [], []
    for name, shape in file.shapes.items():
        kind = next(kinds) if len(shape) == 2 and shape[-1] % 32 == 0 else "F32"
        packed = quantize(file.packed(name).dequantize(), kind)
        values = packed.dequantize()
        mixed.append(PendingTensor(name, shape, packed.type.id, packed.nbytes, [packed.blocks.numpy()]))
        widened.append(PendingTensor(name, shape, 0, values.nbytes, [values.numpy()]))
    write_gguf(tmp_path / "mixed.gguf", file.metadata, mixed)
    write_gguf(tmp_path / "widened.gguf", file.metadata, widened)
    assert mean_kl(logits(tmp_path / "widened.gguf"), logits(tmp_path / "mixed.gguf")) < PACKED_TOLERANCE


def test_three_rope_sections_serve_as_four(plain, tmp_path):
    sections = WeightFile(plain).metadata["qwen35.rope.dimension_sections"][:3]
    changed = rewritten(plain, tmp_path / "ollama", {"qwen35.rope.dimension_sections": sections})
    assert torch.equal(logits(changed), logits(plain))


@pytest.mark.parametrize(
    ("changes", "extra", "named"),
    [
        ({"qwen35.attention.head_count_kv": np.array([0, 0, 0, 2])}, [], "qwen35.attention.head_count_kv"),
        ({}, [PendingTensor("v.pos_embed.weight", (8,), 0, 32, [np.zeros(8, "f4")])], "v.pos_embed.weight"),
    ],
)
def test_the_rest_of_ollamas_dialect_is_refused_by_name(plain, tmp_path, changes, extra, named):
    with pytest.raises(ModelError, match=named):
        logits(rewritten(plain, tmp_path / "ollama", changes, extra))
