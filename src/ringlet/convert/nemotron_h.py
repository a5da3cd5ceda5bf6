"""Converts Nemotron-H, each of whose layers has one `mixer`: Mamba-2, attention, an MLP or experts."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ringlet.convert.llama import permute_for_rope
from ringlet.convert.mamba2 import Mamba2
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
from ringlet.errors import ModelError
from ringlet.gguf import Metadata

LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}
MAMBA_KEYS = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
EXPERT_KEYS = {
    "count": "n_routed_experts",
    "used_count": "num_experts_per_tok",
    "feed_forward_length": "moe_intermediate_size",
    "shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    "shared_count": "n_shared_experts",
    "group_count": "n_group",
    "group_used_count": "topk_group",
}


def recipe(config: Metadata) -> Recipe:
    require(config, "nemotron_h", mlp_hidden_act="relu2", mamba_hidden_act="silu")
    listed = config.texts("layers_block_type", []) or list(config.text("hybrid_override_pattern"))
    usual = {"num_hidden_layers": len(listed), "rms_norm_eps": config.number("layer_norm_epsilon")}
    model = Decoder(config.amended(layers_block_type=listed, **usual))
    kinds = [LETTERS.get(kind, kind) for kind in layer_types(model, "layers_block_type", *LETTERS, *"M*-E")]
    if has_experts := "E" in kinds:
        if "-" in kinds:
            raise ModelError("GGUF cannot hold a nemotron_h with both MLPs and experts; use another model.")
        model.ffn = size(config, "moe_intermediate_size")
    sizes = (size(config, key) for key in MAMBA_KEYS)
    mamba = Mamba2._make([*sizes, config.flag("use_conv_bias"), config.flag("use_bias")])
    keys = model.hyperparameters() | mamba.hyperparameters() | (_expert_keys(model) if has_experts else {})
    permute, norm = (
        partial(permute_for_rope, head_size=model.head_size),
        model.named_norms({"attn_norm": "norm"}),
    )
    attention = {
        name: replace(x, name=x.name.replace("self_attn", "mixer"))
        for name, x in model.attention(permute).items()
    }
    ffn = _experts(model) if has_experts else _mlp(model, model.ffn, "mixer")
    mixers = {"M": mamba.sources(model, "mixer"), "*": attention, "-": ffn, "E": ffn}
    sources = model.sources([norm | mixers[kind] for kind in kinds])
    for name, origin in ("token_embd", "embeddings"), ("output_norm", "norm_f"):
        sources[f"{name}.weight"] = replace(sources[f"{name}.weight"], name=f"model.{origin}.weight")
    keys["attention.head_count_kv"] = per_layer(model.kv_heads, [kind == "*" for kind in kinds])
    keys["feed_forward_length"] = per_layer(model.ffn, [kind in "-E" for kind in kinds])
    keys["attention.layer_norm_epsilon"] = keys["attention.layer_norm_rms_epsilon"]  # llama.cpp requires it.
    if not has_experts:
        return Recipe("nemotron_h", keys, sources)
    mtp_keys = {
        "attention.head_count_kv": np.append(keys["attention.head_count_kv"], np.int32(model.kv_heads)),
        "feed_forward_length": np.append(keys["feed_forward_length"], np.int32(model.ffn)),
    }
    mtp_block = _mtp_block(model, norm | attention, ffn)
    return Recipe("nemotron_h_moe", keys, sources, skipped=("mtp.*",), mtp_block=mtp_block, mtp_keys=mtp_keys)


def _mlp(model: Decoder, inner: int, module: str, suffix: str = "") -> dict[str, Source]:
    biased = model.config.flag("mlp_bias")
    up = linear(f"ffn_up{suffix}", f"{module}.up_proj", inner, model.width, biased)
    return up | linear(f"ffn_down{suffix}", f"{module}.down_proj", model.width, inner, biased)


def _expert_keys(model: Decoder) -> dict[str, Any]:
    config = model.config
    return {
        **{f"expert_{key}": size(config, name) for key, name in EXPERT_KEYS.items()},
        "expert_weights_norm": config.flag("norm_topk_prob"),
        "expert_weights_scale": config.number("routed_scaling_factor"),
        **({"moe_latent_size": size(config, "moe_latent_size")} if "moe_latent_size" in config else {}),
    }


def _experts(model: Decoder) -> dict[str, Source]:
    config, width = model.config, model.width
    count, latent = size(config, "n_routed_experts"), size(config, "moe_latent_size", width)
    sources = _mlp(
        model, size(config, "moe_shared_expert_intermediate_size"), "mixer.shared_experts", "_shexp"
    )
    sources["ffn_gate_inp.weight"] = Source("mixer.gate.weight", (count, width), keep_f32=True)
    sources["exp_probs_b.bias"] = Source("mixer.gate.e_score_correction_bias", (count,))
    for name, shape in ("up", (count, model.ffn, latent)), ("down", (count, latent, model.ffn)):
        stacked = Source(f"mixer.experts.{name}_proj", shape)
        sources[f"ffn_{name}_exps.weight"] = Source(f"{stacked.name}.weight", shape, alternative=stacked)
    if "moe_latent_size" in config:
        sources |= linear("ffn_latent_down", "mixer.fc1_latent_proj", latent, width, config.flag("mlp_bias"))
        sources |= linear("ffn_latent_up", "mixer.fc2_latent_proj", width, latent, config.flag("mlp_bias"))
    return sources


def _mtp_block(model: Decoder, attention: dict[str, Source], experts: dict[str, Source]) -> dict[str, Source]:
    """Return the MTP block, which is two layers in the checkpoint and one in GGUF."""
    first = attention | model.named_norms({"nextn.enorm": "enorm", "nextn.hnorm": "hnorm"})
    first |= linear("nextn.eh_proj", "eh_proj", model.width, 2 * model.width)
    last = experts | model.named_norms(
        {"post_attention_norm": "norm", "nextn.shared_head_norm": "final_layernorm"}
    )
    return {
        f"blk.{model.layers}.{name}": source.under(f"mtp.layers.{index}.")
        for index, layer in enumerate((first, last))
        for name, source in layer.items()
    }
