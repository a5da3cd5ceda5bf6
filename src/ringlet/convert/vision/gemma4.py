"""Converts Gemma 4's two vision encoders."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ringlet.convert.checkpoint import Checkpoint
from ringlet.convert.recipe import Recipe, Source, linear, require, size
from ringlet.convert.vision.tower import Sources, Tower, norms, under
from ringlet.models.vision.gemma4 import TOKENS

_KERNEL = "patch_embedder.input_proj.weight"
_DEFAULTS = {
    **{"num_hidden_layers": 16, "hidden_size": 768, "intermediate_size": 3072, "patch_size": 16},
    **{"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64, "rms_norm_eps": 1e-6},
    **{"pooling_kernel_size": 3, "position_embedding_size": 10_240},
}
_NORMS = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}


def recipe(checkpoint: Checkpoint) -> Recipe:
    tower = Tower(checkpoint, _DEFAULTS)
    config, width, patch = tower.config, tower.width, tower.patch
    require(config, "Gemma 4", hidden_activation="gelu_pytorch_tanh", **{"rope_parameters.rope_theta": 100})

    def as_convolution(weight: Tensor) -> Tensor:
        return weight.view(width, patch, patch, 3).permute(0, 3, 1, 2)

    table = 2, size(config, "position_embedding_size"), width
    sources = tower.blocks(_block(tower), "encoder.layers.") | {
        "v.patch_embd.weight": Source(
            _KERNEL, (width, 3, patch, patch), as_convolution, True, (width, 3 * patch**2)
        ),
        "v.position_embd.weight": Source("patch_embedder.position_embedding_table", table, keep_f32=True),
    }
    if config.flag("standardize", False):
        sources |= {f"v.{name}": Source(name, (width,)) for name in ("std_bias", "std_scale")}
    keys = {
        "projector_type": "gemma4v",
        "attention.head_count_kv": size(config, "num_key_value_heads"),
        "attention.head_dim": size(config, "head_dim"),
    }
    return _recipe(tower, keys, under(tower.prefix_of(_KERNEL), sources))


def unified(checkpoint: Checkpoint) -> Recipe:
    no_blocks = dict.fromkeys(["num_hidden_layers", "intermediate_size", "num_attention_heads"], 0)
    tower = Tower(checkpoint, _DEFAULTS | no_blocks | {"hidden_size": 3840})
    width, count = tower.width, size(tower.config, "mm_posemb_size", 1120)
    inputs = 3 * (tower.patch * size(tower.config, "pooling_kernel_size")) ** 2

    def channels_first(weight: Tensor) -> Tensor:
        return torch.unflatten(weight, -1, (-1, 3)).mT.flatten(-2)

    first = norms({"v.patch_norm.1": "patch_ln1"}, inputs) | linear(
        "v.patch_embd", "patch_dense", width, inputs
    )
    sources = {name: replace(source, transform=channels_first) for name, source in first.items()}
    sources |= norms({"v.patch_norm.2": "patch_ln2", "v.patch_norm.3": "pos_norm"}, width)
    by_axis = partial(torch.transpose, dim0=0, dim1=1)
    sources["v.position_embd.weight"] = Source(
        "pos_embedding", (2, count, width), by_axis, True, (count, 2, width)
    )
    sources["v.patch_embd.bias"] = Source("patch_dense.bias", (width,))
    return _recipe(tower, {"projector_type": "gemma4uv"}, under(tower.prefix_of("patch_dense.bias"), sources))


def _recipe(tower: Tower, keys: dict[str, Any], sources: Sources) -> Recipe:
    merge, name = size(tower.config, "pooling_kernel_size"), "model.embed_vision.embedding_projection"
    shared = {
        "image_size": 224,  # llama.cpp wants one, and does not use it.
        "projector.scale_factor": merge,
        "attention.layer_norm_epsilon": tower.config.number("rms_norm_eps"),
        "image_max_pixels": size(tower.processor, "max_soft_tokens", TOKENS) * (merge * tower.patch) ** 2,
        "bidirectional": tower.checkpoint.config.get("use_bidirectional_attention") == "vision",
    }
    projection = linear("mm.input_projection", name, tower.text_width, tower.width)
    return tower.recipe({"use_gelu": True}, keys | shared, sources | projection, ((0,) * 3, (1,) * 3))


def _block(tower: Tower) -> Sources:
    config, width, dim = tower.config, tower.width, size(tower.config, "head_dim")
    wide, narrow = (dim * size(config, key) for key in ("num_attention_heads", "num_key_value_heads"))
    block = norms(_NORMS, width, biased=False)
    block |= norms({f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"}, dim, biased=False)
    for name, origin, *shape in (
        ("attn_q", "self_attn.q_proj", wide, width),
        ("attn_k", "self_attn.k_proj", narrow, width),
        ("attn_v", "self_attn.v_proj", narrow, width),
        ("attn_out", "self_attn.o_proj", width, wide),
        ("ffn_gate", "mlp.gate_proj", tower.ffn, width),
        ("ffn_up", "mlp.up_proj", tower.ffn, width),
        ("ffn_down", "mlp.down_proj", width, tower.ffn),
    ):
        block |= linear(name, f"{origin}.linear", shape[0], shape[1])
        if config.flag("use_clipped_linears", False):
            bounds = map("_".join, product(("input", "output"), ("min", "max")))
            block |= {f"{name}.{bound}": Source(f"{origin}.{bound}", (1,)) for bound in bounds}
    return block
