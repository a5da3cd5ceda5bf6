"""Converts Llama and the models that share its layout: SmolLM, Mistral, Mixtral, Ministral."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringlet.convert.moe import Mixtral
from ringlet.convert.recipe import ROPE_TYPES, Decoder, Recipe, require, size
from ringlet.gguf import Metadata
from ringlet.models.smollm3 import NOPE_PERIOD


def recipe(config: Metadata) -> Recipe:
    return replace(like_llama(Decoder(config)), skipped=("model.vision_model.*", "model.connector.*"))


def mixtral(config: Metadata) -> Recipe:
    return like_llama(Mixtral(config))


def smollm3(config: Metadata) -> Recipe:
    model = Decoder(config)
    if "no_rope_layers" in config:  # Despite the name, a 1 marks a layer that has RoPE.
        require(config, "smollm3", no_rope_layers=[(i + 1) % NOPE_PERIOD > 0 for i in range(model.layers)])
    else:
        require(config, "smollm3", no_rope_layer_interval=NOPE_PERIOD)
    return like_llama(model, "smollm3")


def ministral3(config: Metadata) -> Recipe:
    model = Decoder(config)
    keys = {
        "attention.temperature_scale": model.rope.number("llama_4_scaling_beta"),
        "rope.scaling.original_context_length": size(model.rope, "original_max_position_embeddings"),
    }
    return replace(
        like_llama(model, "mistral3", keys), skipped=("*vision_tower.*", "*multi_modal_projector.*")
    )


def permute_for_rope(rows: Tensor, head_size: int) -> Tensor:
    """Reorder Q/K rows: RoPE pairs rows i and i + d/2 in the checkpoint, but adjacent rows in GGUF."""
    return torch.unflatten(rows, 0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(rows.shape)


def like_llama(model: Decoder, architecture: str = "llama", keys: dict[str, Any] | None = None) -> Recipe:
    model.warn_of_dropped_window()

    permute = partial(permute_for_rope, head_size=model.head_size)
    layer = model.norms() | model.attention(permute) | model.feed_forward()
    stretched = model.rope_type(*ROPE_TYPES, "llama3") == "llama3"
    return Recipe(
        architecture,
        model.hyperparameters() | model.rope_scaling("llama3") | (keys or {}),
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
