"""Converts Phi-3 and Phi-4, whose QKV and gate/up projections are fused in the checkpoint and in GGUF."""

import math

import torch
from torch import Tensor

from ringlet.convert.recipe import Decoder, Recipe, Source, size
from ringlet.errors import ModelError
from ringlet.gguf import Metadata


def recipe(config: Metadata) -> Recipe:
    model = Decoder(config)
    model.warn_of_dropped_window()
    width, queries, keys = model.width, model.heads * model.head_size, model.kv_heads * model.head_size
    layer = model.norms() | {
        "attn_qkv.weight": Source("self_attn.qkv_proj.weight", (queries + 2 * keys, width)),
        "attn_output.weight": Source("self_attn.o_proj.weight", (width, queries)),
        "ffn_up.weight": Source("mlp.gate_up_proj.weight", (2 * model.ffn, width)),
        "ffn_down.weight": Source("mlp.down_proj.weight", (width, model.ffn)),
    }
    dims = int(model.head_size * model.rope.number("partial_rotary_factor", 1.0))
    hyperparameters, factors = model.hyperparameters() | {"rope.dimension_count": dims}, {}
    if model.rope_type("default", "longrope", "su") != "default":
        original = size(model.rope, "original_max_position_embeddings")
        hyperparameters["rope.scaling.original_context_length"] = original
        hyperparameters["rope.scaling.attn_factor"] = _magnitude(model, original)
        factors = {f"rope_factors_{kind}.weight": _factors(model, kind, dims) for kind in ("long", "short")}
    return Recipe("phi3", hyperparameters, model.sources([layer] * model.layers), computed=factors)


def _magnitude(model: Decoder, original: int) -> float:
    stretch = model.rope.number("factor", size(model.config, "max_position_embeddings") / original)
    return model.rope.number("attention_factor", math.sqrt(1 + math.log(max(stretch, 1), max(original, 2))))


def _factors(model: Decoder, kind: str, dims: int) -> Tensor:
    listed = model.rope.array(f"{kind}_factor")
    if len(listed) != dims // 2 or not all(isinstance(factor, int | float) for factor in listed):
        raise ModelError(
            f"In config.json, {kind}_factor is not {dims // 2} numbers; restore the model's own."
        )
    return torch.tensor(listed, dtype=torch.float32, device="cpu")
