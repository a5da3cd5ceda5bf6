"""Converts Qwen2 and Qwen3. Unlike Llama's, their Q and K rows are not permuted for RoPE."""

from ringlet.convert.moe import MoeDecoder
from ringlet.convert.recipe import Decoder, Recipe, Source
from ringlet.gguf import Metadata


def qwen2(config: Metadata) -> Recipe:
    model = Decoder(config)
    return _recipe("qwen2", model, model.attention(qkv_biases=True))


def qwen3(config: Metadata) -> Recipe:
    model = Decoder(config)
    return _recipe("qwen3", model, model.attention() | model.head_norms())


def qwen3moe(config: Metadata) -> Recipe:
    model = MoeDecoder(config)
    return _recipe("qwen3moe", model, model.attention() | model.head_norms())


def _recipe(architecture: str, model: Decoder, attention: dict[str, Source]) -> Recipe:
    model.warn_of_dropped_window()
    layer = model.norms() | attention | model.feed_forward()
    return Recipe(
        architecture, model.hyperparameters() | model.rope_scaling(), model.sources([layer] * model.layers)
    )
