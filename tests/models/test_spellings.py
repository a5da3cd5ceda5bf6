"""llama.cpp's converter may stack projections under one name, scale them apart, and append a draft block."""

import pytest
import torch

from ringlet.errors import ModelError
from ringlet.gguf import GGUFFile
from ringlet.nn import load_linears
from tests.support.model_files import Converted, reference_logits, relative_error, tensors_of, write_floats

STACKS = {
    "blk.0.attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "blk.0.ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "blk.3.attn_qkv": ["attn_q", "attn_k", "attn_v"],
}


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    return Converted("qwen2").write(tmp_path_factory.mktemp("spellings"))


def with_tensors(path, tensors):
    return write_floats(path.with_name("changed.gguf"), GGUFFile(path).metadata, tensors)


def test_stacked_projections_and_a_draft_block_change_nothing(tmp_path):
    apart = Converted("qwen35").write(tmp_path)
    tensors = tensors_of(apart)
    for name, parts in STACKS.items():
        tensors[f"{name}.weight"] = torch.cat([tensors.pop(f"{name[:6]}{part}.weight") for part in parts])
    tensors["blk.4.nextn.enorm.weight"] = torch.ones(128)
    metadata = {**GGUFFile(apart).metadata, "qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    stacked = write_floats(tmp_path / "stacked.gguf", metadata, tensors)
    torch.testing.assert_close(reference_logits(apart), reference_logits(stacked))


def test_a_stacked_projection_keeps_its_rotation(tmp_path):
    apart = Converted("llama", rotate=64).write(tmp_path)
    tensors, metadata = tensors_of(apart), dict(GGUFFile(apart).metadata)
    tensors["blk.1.attn_qkv.weight"] = torch.cat([tensors.pop(f"blk.1.attn_{x}.weight") for x in "qkv"])
    folded = [name for name in metadata["prism.hadamard.weight_names"] if name in tensors]
    metadata["prism.hadamard.weight_names"] = [*folded, "blk.1.attn_qkv.weight"]
    stacked = write_floats(tmp_path / "stacked.gguf", metadata, tensors)
    torch.testing.assert_close(reference_logits(apart), reference_logits(stacked))


def test_a_missing_part_of_a_projection_is_named(qwen2):
    tensors = tensors_of(qwen2)
    del tensors["blk.1.attn_k.weight"]
    with pytest.raises(ModelError, match=r"lacks the tensor blk\.1\.attn_k\.weight"):
        reference_logits(with_tensors(qwen2, tensors))


def test_biases_may_be_stacked_with_their_matrices_or_stay_apart(qwen2):
    tensors = tensors_of(qwen2)
    for layer, kind in (0, "weight"), (0, "bias"), (1, "weight"):
        parts = [tensors.pop(f"blk.{layer}.attn_{x}.{kind}") for x in "qkv"]
        tensors[f"blk.{layer}.attn_qkv.{kind}"] = torch.cat(parts)
    torch.testing.assert_close(reference_logits(with_tensors(qwen2, tensors)), reference_logits(qwen2))


def test_the_head_may_have_a_bias(qwen2):
    bias = torch.linspace(-1, 1, 320)
    biased = with_tensors(qwen2, tensors_of(qwen2) | {"output.bias": bias})
    torch.testing.assert_close(reference_logits(biased), reference_logits(qwen2) + bias)


def test_a_side_tensor_scales_the_product_and_not_the_bias(qwen2):
    tensors = tensors_of(qwen2)
    matrices = [name for name, x in tensors.items() if x.dim() == 2]
    for factor, name in enumerate(matrices, 2):
        tensors[name] /= factor
        tensors[name.replace(".weight", ".scale")] = torch.tensor([float(factor)])
    scaled = with_tensors(qwen2, tensors | {"blk.0.attn_q.input_scale": torch.tensor([7.0])})
    assert relative_error(reference_logits(qwen2), reference_logits(scaled)) < 1e-4

    ours, plain = (load_linears(path)["blk.1.attn_k.weight"] for path in (scaled, qwen2))
    x = torch.linspace(-1, 1, 128)[None]
    assert relative_error(plain(x).detach(), ours(x).detach()) < 1e-3
    plain.load_state_dict(ours.state_dict())
    assert torch.equal(plain(x), ours(x))


@pytest.mark.parametrize("scale", [[1.0, 2.0], [torch.inf]])
def test_a_scale_is_one_finite_number(qwen2, scale):
    damaged = with_tensors(qwen2, tensors_of(qwen2) | {"blk.0.ffn_up.scale": torch.tensor(scale)})
    with pytest.raises(ModelError, match=r"blk\.0\.ffn_up\.scale is not one finite number"):
        reference_logits(damaged)
