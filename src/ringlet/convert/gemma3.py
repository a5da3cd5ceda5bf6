"""Converts Gemma 3 and EmbeddingGemma, which have four norms per layer and two kinds of RoPE."""

from ringlet.convert.recipe import Decoder, Recipe, full_attention_period, plus_one, require, size
from ringlet.gguf import Metadata
from ringlet.models.gemma3 import score_divisor


def recipe(config: Metadata) -> Recipe:
    sliding = config.under("rope_parameters.sliding_attention.")
    model = Decoder(config, "gelu_pytorch_tanh")
    divisor = score_divisor(model.layers, model.width, model.heads, model.head_size)
    implied = {"query_pre_attn_scalar": divisor, "attn_logit_softcapping": 0}
    require(config, "gemma3", **implied, **{"rope_parameters.sliding_attention.rope_type": "default"})
    period = full_attention_period(model, size(config, "sliding_window_pattern", 6))
    hyperparameters = model.hyperparameters() | model.rope_scaling()
    hyperparameters |= {
        "attention.sliding_window": size(config, "sliding_window"),
        "attention.sliding_window_pattern": period,
        "rope.freq_base_swa": sliding.number("rope_theta", config.number("rope_local_base_freq", 1e4)),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0.0),
    }
    layer = (
        model.sandwich_norms(plus_one) | model.attention() | model.head_norms(plus_one) | model.feed_forward()
    )
    sources = model.sources([layer] * model.layers, norm=plus_one)
    if config.flag("use_bidirectional_attention", False):
        del sources["output.weight"]
        return Recipe("gemma-embedding", hyperparameters | {"attention.causal": False}, sources)
    return Recipe("gemma3", hyperparameters, sources, skipped=("*vision_tower.*", "*multi_modal_projector.*"))
