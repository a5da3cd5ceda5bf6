"""Converts GLM-4.5 to 4.7, whose RoPE turns only a part of each head."""

from ringlet.convert.moe import DeepSeekMoeDecoder
from ringlet.convert.recipe import Recipe
from ringlet.gguf import Metadata

MTP_COPIES = "model.layers.*.embed_tokens.*", "model.layers.*.shared_head.head.*"  # of the model's own


def recipe(config: Metadata) -> Recipe:
    model = DeepSeekMoeDecoder(config)
    turned = int(model.head_size * model.rope.number("partial_rotary_factor"))
    layer = model.named_norms(
        {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
    )
    layer |= model.attention(qkv_biases=config.flag("attention_bias"))
    layer |= model.head_norms() if config.flag("use_qk_norm") else {}
    return Recipe(
        "glm4moe",
        model.hyperparameters() | model.rope_scaling() | {"rope.dimension_count": turned},
        model.sources([layer | model.feed_forward_of(index) for index in range(model.layers)]),
        skipped=MTP_COPIES,
        mtp_block=model.mtp_block(layer | model.feed_forward()),
    )
