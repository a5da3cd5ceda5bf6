"""Converts Gemma 3, which has four norms per layer and a separate RoPE for its sliding-window layers."""

from ringlet.convert.recipe import Decoder, Recipe, Source, full_attention_period, plus_one, size
from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.models.gemma3 import score_divisor

# The published multimodal configs leave out whatever equals the default in `transformers`.
DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}
NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def recipe(given: Metadata) -> Recipe:
    full, sliding = (given.under(f"rope_parameters.{kind}_attention.") for kind in ("full", "sliding"))
    config = Metadata({**DEFAULTS, **given, **full}, source="config.json")
    model = Decoder(config, "gelu_pytorch_tanh")
    divisor = score_divisor(model.layers, model.width, model.heads, model.head_size)
    implied = {
        "query_pre_attn_scalar": divisor,
        "attn_logit_softcapping": 0,
        "use_bidirectional_attention": False,
    }
    for key, value in (implied | {"rope_parameters.sliding_attention.rope_type": "default"}).items():
        if config.get(key, value) != value:
            raise ModelError(
                f"GGUF cannot hold a gemma3 whose {key} is {config[key]}; use a model with {value}."
            )
    period = full_attention_period(model, size(config, "sliding_window_pattern", 6))
    hyperparameters = model.hyperparameters() | model.rope_scaling()
    hyperparameters |= {
        "attention.sliding_window": size(config, "sliding_window"),
        "attention.sliding_window_pattern": period,
        "rope.freq_base_swa": sliding.number("rope_theta", config.number("rope_local_base_freq", 1e4)),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0.0),
    }
    layer = {
        f"{ours}.weight": Source(f"{theirs}.weight", (model.width,), plus_one)
        for ours, theirs in NORMS.items()
    }
    layer |= model.attention() | model.head_norms(plus_one) | model.feed_forward()
    sources = model.sources([layer] * model.layers, norm=plus_one)
    return Recipe("gemma3", hyperparameters, sources, skipped=("*vision_tower.*", "*multi_modal_projector.*"))
