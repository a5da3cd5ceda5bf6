"""Converts Granite 4, whose layers have Mamba-2 or attention, and may have experts."""

from functools import partial

from ringlet.convert.granite import GraniteMoe, factors, fused_mlp
from ringlet.convert.llama import permute_for_rope
from ringlet.convert.mamba2 import Mamba2
from ringlet.convert.recipe import Decoder, Recipe, layer_types, per_layer, size
from ringlet.gguf import Metadata


def recipe(config: Metadata) -> Recipe:
    if has_experts := config.integer("num_local_experts", 0):
        model: Decoder = GraniteMoe(config)
        ffn = model.feed_forward()
    else:
        model = Decoder(config.amended(intermediate_size=size(config, "shared_intermediate_size")))
        ffn = fused_mlp("shared_mlp", "", model.ffn, model.width)
    kinds = layer_types(model, "layer_types", "attention", "full_attention", "mamba", "linear_attention")
    attends = [kind in ("attention", "full_attention") for kind in kinds]
    keys = model.hyperparameters() | model.rope_scaling() | factors(config)
    keys["rope.scaling.finetuned"] = config.text("position_embedding_type", "") == "rope"
    attention = model.attention(partial(permute_for_rope, head_size=model.head_size))
    if all(attends):
        layers = [model.norms() | attention | ffn] * model.layers
        return Recipe("granitemoe" if has_experts else "granite", keys, model.sources(layers))

    heads, *sizes = (size(config, f"mamba_{key}") for key in ("n_heads", "n_groups", "d_state", "d_conv"))
    dim = size(config, "mamba_expand") * model.width // heads
    mamba = Mamba2._make([heads, dim, *sizes, config.flag("mamba_conv_bias"), config.flag("mamba_proj_bias")])
    keys |= mamba.hyperparameters() | {"attention.head_count_kv": per_layer(model.kv_heads, attends)}
    layers = [model.norms() | (attention if x else mamba.sources(model, "mamba")) | ffn for x in attends]
    return Recipe("granitehybrid", keys, model.sources(layers))
