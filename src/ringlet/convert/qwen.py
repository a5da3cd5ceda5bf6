"""Converts Qwen2, Qwen3 and their VL models. Unlike Llama's, their Q and K rows are not permuted for RoPE."""

from dataclasses import replace

from ringlet.convert.moe import MoeDecoder
from ringlet.convert.recipe import Decoder, Recipe, Source, require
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


def qwen2vl(config: Metadata) -> Recipe:
    model = Decoder(config)
    return _with_mrope(_recipe("qwen2vl", model, model.attention(qkv_biases=True)), model, [16, 24, 24])


def qwen3vl(config: Metadata) -> Recipe:
    return _with_deepstack("qwen3vl", Decoder(config))


def qwen3vlmoe(config: Metadata) -> Recipe:
    require(config, "qwen3vlmoe", decoder_sparse_step=1, mlp_only_layers=[])
    return _with_deepstack("qwen3vlmoe", MoeDecoder(config))


def _with_deepstack(architecture: str, model: Decoder) -> Recipe:
    text = _recipe(architecture, model, model.attention() | model.head_norms())
    layers = len(model.config.array("vision_config.deepstack_visual_indexes", [8, 16, 24]))
    return _with_mrope(text, model, [24, 20, 20], n_deepstack_layers=layers)


def _with_mrope(text: Recipe, model: Decoder, sections: list[int], **keys: object) -> Recipe:
    keys["rope.dimension_sections"] = model.mrope_sections(sections)
    return replace(text, hyperparameters=text.hyperparameters | keys, skipped=("*visual.*",))


def _recipe(architecture: str, model: Decoder, attention: dict[str, Source]) -> Recipe:
    model.warn_of_dropped_window()
    layer = model.norms() | attention | model.feed_forward()
    return Recipe(
        architecture,
        model.hyperparameters() | model.rope_scaling("mrope"),
        model.sources([layer] * model.layers),
    )
