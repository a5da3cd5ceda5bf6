"""Converts the encoders of Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from ringlet.convert.checkpoint import Checkpoint
from ringlet.convert.recipe import Recipe, Source, linear, require, size
from ringlet.convert.vision.tower import Sources, Tower, norms, under

_KERNEL = "patch_embed.proj.weight"
_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)  # mean and deviation
_COMMON = {"num_attention_heads": 16, "spatial_merge_size": 2}
_QWEN25 = {"num_hidden_layers": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14}
_QWEN3 = {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}


def qwen25(checkpoint: Checkpoint) -> Recipe:
    tower = Tower(checkpoint, _COMMON | _QWEN25)
    config, width = tower.config, tower.width
    full = [*config.array("fullatt_block_indexes", [7, 15, 23, 31])]
    period = int(full[0]) + 1 if full else tower.layers + 1
    require(
        config,
        "Qwen2.5-VL",
        hidden_act="silu",
        fullatt_block_indexes=[*range(period - 1, tower.layers, period)],
    )
    block = norms({"ln1": "norm1", "ln2": "norm2"}, width, biased=False)
    for index, name in enumerate("qkv"):
        third = partial(torch.narrow, dim=0, start=index * width, length=width)
        for kind, rest in ("weight", (width,)), ("bias", ()):
            stored = 3 * width, *rest
            block[f"attn_{name}.{kind}"] = Source(
                f"attn.qkv.{kind}", (width, *rest), third, stored_shape=stored
            )
    block |= linear("attn_out", "attn.proj", width, width, True)
    block |= linear("ffn_gate", "mlp.gate_proj", tower.ffn, width, True)
    block |= linear("ffn_up", "mlp.up_proj", tower.ffn, width, True)
    block |= linear("ffn_down", "mlp.down_proj", width, tower.ffn, True)
    sources = _kernels(tower) | tower.blocks(block, "blocks.")
    sources |= norms({"v.post_ln": "merger.ln_q"}, width, biased=False)
    sources |= _merger(tower, {"mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2"})
    keys = {"image_size": 560, "n_wa_pattern": period, "window_size": size(config, "window_size", 112)}
    projector = {"projector_type": "qwen2.5vl_merger", "use_silu": True}
    return tower.recipe(projector, keys | _resizing(tower), under(tower.prefix_of(_KERNEL), sources), _CLIP)


def qwen3(checkpoint: Checkpoint) -> Recipe:
    tower = Tower(checkpoint, _COMMON | _QWEN3)
    config, width, prefix = tower.config, tower.width, tower.prefix_of(_KERNEL)
    require(config, "Qwen3-VL", hidden_act="gelu_pytorch_tanh")
    positions = size(config, "num_position_embeddings", 2304)
    block = norms({"ln1": "norm1", "ln2": "norm2"}, width)
    block |= linear("attn_qkv", "attn.qkv", 3 * width, width, True)
    block |= linear("attn_out", "attn.proj", width, width, True)
    block |= linear("ffn_up", "mlp.linear_fc1", tower.ffn, width, True)
    block |= linear("ffn_down", "mlp.linear_fc2", width, tower.ffn, True)
    sources = _kernels(tower) | {
        "v.patch_embd.bias": Source("patch_embed.proj.bias", (width,)),
        "v.position_embd.weight": Source("pos_embed.weight", (positions, width), keep_f32=True),
    }
    sources |= tower.blocks(block, "blocks.") | norms({"v.post_ln": "merger.norm"}, width)
    sources |= _merger(tower, {"mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"})
    has_deepstack = tower.outer.text("model_type").startswith("qwen3_vl")
    deepstack = [*config.array("deepstack_visual_indexes", [8, 16, 24])] * has_deepstack
    for number, index in enumerate(deepstack):
        ours, theirs = f"v.deepstack.{index}", f"deepstack_merger_list.{number}"
        sources |= norms({f"{ours}.norm": f"{theirs}.norm"}, _merged_width(tower))
        sources |= _merger(tower, {f"{ours}.fc{i}": f"{theirs}.linear_fc{i}" for i in (1, 2)})
    keys = {
        "image_size": math.isqrt(positions) * tower.patch,
        "is_deepstack_layers": np.isin(range(tower.layers), deepstack),
    }
    projector = {"projector_type": "qwen3vl_merger", "use_gelu": True}
    return tower.recipe(projector, keys | _resizing(tower), under(prefix, sources))


def _kernels(tower: Tower) -> Sources:
    """Cut the convolution over two frames of a video into one for each frame."""
    shape, stored = ((tower.width, 3, *frames, tower.patch, tower.patch) for frames in ([], [2]))
    return {
        name: Source(_KERNEL, shape, partial(torch.select, dim=2, index=frame), True, stored)
        for frame, name in enumerate(["v.patch_embd.weight", "v.patch_embd.weight.1"])
    }


def _merged_width(tower: Tower) -> int:
    return size(tower.config, "spatial_merge_size") ** 2 * tower.width


def _merger(tower: Tower, names: dict[str, str]) -> Sources:
    (first, second), merged = names.items(), _merged_width(tower)
    return linear(*first, merged, merged, True) | linear(*second, tower.text_width, merged, True)


def _resizing(tower: Tower) -> dict[str, Any]:
    keys, processor = {"spatial_merge_size": size(tower.config, "spatial_merge_size")}, tower.processor
    for end, edge in ("min", "shortest"), ("max", "longest"):
        if pixels := processor.integer(f"{end}_pixels", processor.integer(f"size.{edge}_edge", 0)):
            keys[f"image_{end}_pixels"] = pixels
    return keys
