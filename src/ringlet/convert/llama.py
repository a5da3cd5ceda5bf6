"""Llama, and the models that share its layout."""

import math

import torch
from torch import Tensor

from ringlet.convert.recipe import Decoder, Recipe, Source
from ringlet.gguf import Metadata


def recipe(config: Metadata) -> Recipe:
    model = Decoder(config)
    width, queries, keys = model.width, model.heads * model.head_size, model.kv_heads * model.head_size

    def pair_up(rows: Tensor) -> Tensor:
        """RoPE turns row i of a head with row i + d/2 in the checkpoint, and adjacent rows in GGUF."""
        return rows.view(-1, 2, model.head_size // 2, width).transpose(1, 2).reshape(rows.shape)

    layer = {
        "attn_norm.weight": Source("input_layernorm.weight", (width,)),
        "attn_q.weight": Source("self_attn.q_proj.weight", (queries, width), pair_up),
        "attn_k.weight": Source("self_attn.k_proj.weight", (keys, width), pair_up),
        "attn_v.weight": Source("self_attn.v_proj.weight", (keys, width)),
        "attn_output.weight": Source("self_attn.o_proj.weight", (width, queries)),
        "ffn_norm.weight": Source("post_attention_layernorm.weight", (width,)),
    }
    stretched = model.rope_type("default", "llama3") == "llama3"
    return Recipe(
        "llama",
        model.hyperparameters(),
        model.sources([layer] * model.layers),
        computed={"rope_freqs.weight": _frequency_divisors(model)} if stretched else {},
        skipped=("*.rotary_emb.inv_freq",),
    )


def _frequency_divisors(model: Decoder) -> Tensor:
    """Llama 3 slows the pairs that seldom turn in the original context, keeps fast ones, blends the rest."""
    rope = model.rope
    frequencies = model.rope_base ** -(torch.arange(0, model.head_size, 2).double() / model.head_size)
    turns = frequencies * rope.integer("original_max_position_embeddings") / math.tau
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.reciprocal(kept + (1 - kept) / rope.number("factor"))
