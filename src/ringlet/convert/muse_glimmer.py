"""Converts Muse Glimmer. Its Q and K norms have no weights, so constants stand in for them."""

from functools import partial

import numpy as np
import torch

from ringlet.convert.llama import permute_for_rope
from ringlet.convert.recipe import Decoder, Recipe, linear, plus_one, require, size, sliding_layers
from ringlet.gguf import Metadata
from ringlet.models.muse_glimmer import POST_NORM_EPS


def recipe(config: Metadata) -> Recipe:
    model = Decoder(config)
    slides = sliding_layers(model, [(model.layers - 1 - index) % 4 > 0 for index in range(model.layers)])
    bases = [model.rope_base * flag for flag in slides]
    require(config, "muse-glimmer", post_norm_eps=POST_NORM_EPS, layer_rope_theta=bases)
    keys = {
        "attention.sliding_window": size(config, "sliding_window"),
        "attention.sliding_window_pattern": np.array(slides),
        "logit_scale": config.number("output_multiplier"),
        "final_logit_softcapping": config.number("final_logit_softcapping"),
    }
    layer = model.sandwich_norms(plus_one) | model.attention(
        partial(permute_for_rope, head_size=model.head_size)
    )
    layer |= linear("attn_gate", "self_attn.gate_proj", model.heads * model.head_size, model.width)
    gains = {
        f"blk.{index}.attn_{name}_norm.weight": torch.full((model.head_size,), gain)
        for index in range(model.layers)
        for name, gain in (("q", config.number("qk_scale_factor")), ("k", 1.0))
    }
    return Recipe(
        "muse-glimmer",
        model.hyperparameters() | model.rope_scaling() | keys,
        model.sources([layer | model.feed_forward()] * model.layers),
        computed=gains,
        skipped=("model.vision_*", "model.perception_*"),
    )
