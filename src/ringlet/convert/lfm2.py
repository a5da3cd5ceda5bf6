"""Converts LFM2, whose layers mix tokens by a short convolution or by attention."""

from dataclasses import replace
from typing import Any

from ringlet.convert.moe import MoeDecoder
from ringlet.convert.recipe import (
    Decoder,
    Recipe,
    Source,
    layer_types,
    linear,
    per_layer,
    require,
    size,
)
from ringlet.gguf import Metadata
from ringlet.models.layers.moe import SIGMOID


def recipe(config: Metadata) -> Recipe:
    inner = size(config, "block_ff_dim", size(config, "intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim"):
        inner, multiple = int(2 * inner / 3), size(config, "block_multiple_of")
        inner = -(-int(config.number("block_ffn_dim_multiplier", 1.0) * inner) // multiple) * multiple
    model = Decoder(config.amended(rms_norm_eps=config.number("norm_eps"), intermediate_size=inner))
    return _recipe("lfm2", model, [_mlp(model, inner)] * model.layers, {})


def with_experts(config: Metadata) -> Recipe:
    require(config, "lfm2moe", routed_scaling_factor=1)
    model = Lfm2Moe(config.amended(rms_norm_eps=config.number("norm_eps")))
    inner = size(config, "intermediate_size")
    dense, sparse = config.integer("num_dense_layers"), model.feed_forward()
    if config.flag("use_expert_bias"):
        sparse["exp_probs_b.bias"] = Source("feed_forward.expert_bias", (model.experts,))
    keys = {"feed_forward_length": inner, "leading_dense_block_count": dense, "expert_gating_func": SIGMOID}
    ffns = [_mlp(model, inner) if index < dense else sparse for index in range(model.layers)]
    return _recipe("lfm2moe", model, ffns, keys)


class Lfm2Moe(MoeDecoder):
    module, names = "feed_forward", ("w1", "w3", "w2")


def _mlp(model: Decoder, inner: int) -> dict[str, Source]:
    return (
        linear("ffn_gate", "feed_forward.w1", inner, model.width)
        | linear("ffn_up", "feed_forward.w3", inner, model.width)
        | linear("ffn_down", "feed_forward.w2", model.width, inner)
    )


def _recipe(architecture: str, model: Decoder, ffns: list[dict[str, Source]], keys: dict[str, Any]) -> Recipe:
    config, width, taps = model.config, model.width, size(model.config, "conv_L_cache")
    require(config, architecture, conv_bias=False)
    if "layer_types" in config:
        attends = [kind != "conv" for kind in layer_types(model, "layer_types", "conv", "full_attention")]
    else:
        attends = [i in config.array("full_attn_idxs", range(model.layers)) for i in range(model.layers)]
    conv = {
        **linear("shortconv.in_proj", "conv.in_proj", 3 * width, width),
        "shortconv.conv.weight": Source("conv.conv.weight", (width, taps), keep_f32=True),
        **linear("shortconv.out_proj", "conv.out_proj", width, width),
    }
    attention = {
        **model.attention(),
        **linear("attn_output", "self_attn.out_proj", width, model.heads * model.head_size),
        **{
            f"attn_{x}_norm.weight": Source(f"self_attn.{x}_layernorm.weight", (model.head_size,))
            for x in "qk"
        },
    }
    norms = model.named_norms({"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"})
    sources = model.sources(
        [norms | (attention if x else conv) | ffn for x, ffn in zip(attends, ffns, strict=True)]
    )
    sources["token_embd_norm.weight"] = replace(
        sources.pop("output_norm.weight"), name="model.embedding_norm.weight"
    )
    own = {"attention.head_count_kv": per_layer(model.kv_heads, attends), "shortconv.l_cache": taps}
    return Recipe(architecture, model.hyperparameters() | model.rope_scaling() | own | keys, sources)
