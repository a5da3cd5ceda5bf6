"""The expected types are those that `llama-quantize` of build 9222 chose for the same checkpoints."""

import pytest

from ringlet.convert import convert
from ringlet.weights import WeightFile
from tests.support.checkpoints import save_checkpoint, tiny_model


def types_of(tmp_path, name, file_type, **changes):
    convert(save_checkpoint(tiny_model(name, **changes), tmp_path), tmp_path / "out.gguf", type=file_type)
    return {
        name.removesuffix(".weight"): x.name for name, x in WeightFile(tmp_path / "out.gguf").types.items()
    }


@pytest.mark.parametrize(
    ("file_type", "base", "fallback"),
    [("Q4_K_M", "Q4_K", "Q5_0"), ("Q5_K_M", "Q5_K", "Q5_1"), ("Q6_K", "Q6_K", "Q8_0")],
)
def test_sensitive_layers_get_more_bits_and_odd_widths_smaller_blocks(tmp_path, file_type, base, fallback):
    sizes = {"hidden_size": 256, "intermediate_size": 32, "num_hidden_layers": 9, "head_dim": 4}
    types, more = types_of(tmp_path, "llama", file_type, **sizes), (0, 3, 6, 7, 8)
    assert [types[f"blk.{i}.attn_v"] for i in range(9)] == ["Q6_K" if i in more else base for i in range(9)]
    assert [types[f"blk.{i}.ffn_down"] for i in range(9)] == [
        "Q8_0" if i in more else fallback for i in range(9)
    ]
    others = "token_embd", "output", "blk.0.attn_q", "blk.0.attn_output", "output_norm"
    assert [types[name] for name in others] == [base, "Q6_K", base, "F16", "F32"]


def test_eight_experts_and_a_tied_head(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1, "num_local_experts": 8}
    types = types_of(tmp_path, "mixtral", "Q4_K_M", tie_word_embeddings=True, **sizes)
    parts = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_inp", "ffn_up_exps"
    assert [types[f"blk.0.{part}"] for part in parts] == ["Q4_K", "Q8_0", "Q8_0", "Q5_K", "F32", "Q4_K"]
    assert types["token_embd"] == "Q6_K"
