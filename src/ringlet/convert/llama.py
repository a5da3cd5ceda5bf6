"""Converts Llama and the models that share its layout: SmolLM, Mistral, Mixtral."""

import math
from functools import partial

import torch
from torch import Tensor

from ringlet.convert.moe import Mixtral
from ringlet.convert.recipe import ROPE_TYPES, Decoder, Recipe
from ringlet.gguf import Metadata


def recipe(config: Metadata) -> Recipe:
    return _recipe(Decoder(config))


def mixtral(config: Metadata) -> Recipe:
    return _recipe(Mixtral(config))


def permute_for_rope(rows: Tensor, head_size: int) -> Tensor:
    """Reorder Q/K rows: RoPE pairs rows i and i + d/2 in the checkpoint, but adjacent rows in GGUF."""
    return torch.unflatten(rows, 0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(rows.shape)


def _recipe(model: Decoder) -> Recipe:
    model.warn_of_dropped_window()

    permute = partial(permute_for_rope, head_size=model.head_size)
    layer = model.norms() | model.attention(permute) | model.feed_forward()
    stretched = model.rope_type(*ROPE_TYPES, "llama3") == "llama3"
    return Recipe(
        "llama",
        model.hyperparameters() | model.rope_scaling("llama3"),
        model.sources([layer] * model.layers),
        computed={"rope_freqs.weight": _frequency_divisors(model)} if stretched else {},
    )


def _frequency_divisors(model: Decoder) -> Tensor:
    """Return Llama 3's RoPE divisors, [head_size / 2]: `factor` for low frequencies, 1 for high ones."""
    rope = model.rope
    frequencies = model.rope_base ** -(torch.arange(0, model.head_size, 2).double() / model.head_size)
    turns = frequencies * rope.integer("original_max_position_embeddings") / math.tau
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.reciprocal(kept + (1 - kept) / rope.number("factor"))
