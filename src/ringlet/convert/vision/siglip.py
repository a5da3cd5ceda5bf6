"""Converts SigLIP, with the projector of Gemma 3 or that of SmolVLM and Idefics3."""

import math

from ringlet.convert.checkpoint import Checkpoint
from ringlet.convert.recipe import Recipe, Source, linear, plus_one, require, size
from ringlet.convert.vision.tower import Sources, Tower, norms, under

_COMMON = {"num_hidden_layers": 12, "intermediate_size": 3072, "image_size": 224}


def idefics3(checkpoint: Checkpoint) -> Recipe:
    tower = Tower(checkpoint, _COMMON | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32})
    merge, square = size(tower.outer, "scale_factor", 2), size(tower.config, "image_size")
    splits = tower.processor.flag("do_image_splitting", True)
    keys = {
        "image_size": square,
        "projector.scale_factor": merge,
        "preproc_image_size": size(tower.processor, "size.longest_edge", 4 * square) if splits else square,
    }
    name = "model.connector.modality_projection.proj"
    sources = _encoder(tower) | linear("mm.model.fc", name, tower.text_width, merge**2 * tower.width)
    return tower.recipe({"projector_type": "idefics3", "use_gelu": True}, keys, sources)


def gemma3(checkpoint: Checkpoint) -> Recipe:
    tower = Tower(checkpoint, _COMMON | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16})
    square, across = (
        size(tower.config, "image_size"),
        math.isqrt(size(tower.outer, "mm_tokens_per_image", 256)),
    )
    keys = {"image_size": square, "projector.scale_factor": square // tower.patch // across}
    shape = tower.width, tower.text_width
    projector = {
        "mm.soft_emb_norm.weight": Source("mm_soft_emb_norm.weight", (tower.width,), plus_one),
        "mm.input_projection.weight": Source("mm_input_projection_weight", shape, keep_f32=True),
    }
    sources = _encoder(tower) | under(tower.prefix_of("mm_input_projection_weight"), projector)
    return tower.recipe({"projector_type": "gemma3", "use_gelu": True}, keys, sources)


def _encoder(tower: Tower) -> Sources:
    require(tower.config, "SigLIP", hidden_act="gelu_pytorch_tanh")
    width, patches = tower.width, (size(tower.config, "image_size") // tower.patch) ** 2
    block = norms({"ln1": "layer_norm1", "ln2": "layer_norm2"}, width)
    for name in "q", "k", "v", "out":
        block |= linear(f"attn_{name}", f"self_attn.{name}_proj", width, width, True)
    block |= linear("ffn_up", "mlp.fc1", tower.ffn, width, True)
    block |= linear("ffn_down", "mlp.fc2", width, tower.ffn, True)
    kernel, shape = "embeddings.patch_embedding.weight", (width, 3, tower.patch, tower.patch)
    sources = {
        "v.patch_embd.weight": Source(kernel, shape, keep_f32=True),
        "v.patch_embd.bias": Source("embeddings.patch_embedding.bias", (width,)),
        "v.position_embd.weight": Source(
            "embeddings.position_embedding.weight", (patches, width), keep_f32=True
        ),
        **tower.blocks(block, "encoder.layers."),
        **norms({"v.post_ln": "post_layernorm"}, width),
    }
    return under(tower.prefix_of(kernel), sources)
