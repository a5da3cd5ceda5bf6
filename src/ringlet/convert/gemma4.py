"""Converts Gemma 4, whose layers with full attention have heads of their own size and number."""

from copy import copy
from typing import Any

import numpy as np
import torch

from ringlet.convert.recipe import Decoder, Recipe, Source, linear, require, size, sliding_layers
from ringlet.errors import ModelError
from ringlet.gguf import Metadata

STILL = 1e30  # This divisor of a RoPE frequency stops its pair from turning.
OTHER_PARTS = "model.vision_*", "model.audio_*", "model.embed_vision.*", "model.embed_audio.*"


def recipe(config: Metadata) -> Recipe:
    model = Gemma4(config)
    sources = model.sources([model.layer(index) for index in range(model.layers)])
    if model.ple:
        total = model.layers * model.ple
        sources |= linear("per_layer_token_embd", "model.embed_tokens_per_layer", model.vocabulary, total)
        sources |= linear("per_layer_model_proj", "model.per_layer_model_projection", total, model.width)
        sources["per_layer_proj_norm.weight"] = Source("model.per_layer_projection_norm.weight", (model.ple,))
    pairs = torch.arange(model.full.head_size // 2)
    turning = pairs < int(model.full.head_size * model.rope.number("partial_rotary_factor", 1.0) // 2)
    unused = (f"model.layers.{index}.self_attn.[kv]_*" for index in range(model.cached, model.layers))
    computed = {"rope_freqs.weight": torch.where(turning, 1.0, STILL)}
    return Recipe("gemma4", model.hyperparameters(), sources, computed, skipped=(*OTHER_PARTS, *unused))


class Gemma4(Decoder):
    """This has the sizes of a sliding layer, and `full` those of the others."""

    def __init__(self, config: Metadata) -> None:
        super().__init__(config, "gelu_pytorch_tanh")
        self.rope_type("proportional")
        require(config, "gemma4", **{"rope_parameters.sliding_attention.rope_type": "default"})
        if config.get("use_bidirectional_attention") == "all":
            raise ModelError("This gemma4 attends in both directions, so it writes no text; use another.")
        self.slides = [*sliding_layers(self, [(i + 1) % 6 > 0 for i in range(self.layers)])[:-1], False]
        self.cached = self.layers - config.integer("num_kv_shared_layers")
        self.ple = config.integer("hidden_size_per_layer_input", 0)
        self.has_experts = config.flag("enable_moe_block", False)
        self.full_has_values = not config.flag("attention_k_eq_v")
        self.full = copy(self)
        self.full.head_size = self._in_full_layers("head_dim", size(config, "global_head_dim", 512))
        kv_heads = (
            self.kv_heads
            if self.full_has_values
            else size(config, "num_global_key_value_heads", self.kv_heads)
        )
        self.full.kv_heads = self._in_full_layers("num_key_value_heads", kv_heads)

    def _in_full_layers(self, key: str, default: int) -> int:
        overrides = self.config.under("per_layer_config.")
        return next((size(overrides, name) for name in overrides if name.endswith(f".{key}")), default)

    def ffn_of(self, index: int) -> int:
        return self.ffn * (2 if index >= self.cached and self.config.flag("use_double_wide_mlp") else 1)

    def hyperparameters(self) -> dict[str, Any]:
        config, wide, narrow = self.config, self.full.head_size, self.head_size
        keys = super().hyperparameters() | {
            "feed_forward_length": np.array([self.ffn_of(index) for index in range(self.layers)], np.int32),
            "attention.head_count_kv": np.where(self.slides, self.kv_heads, self.full.kv_heads).astype(
                np.int32
            ),
            "attention.sliding_window": size(config, "sliding_window"),
            "attention.sliding_window_pattern": np.array(self.slides),
            "attention.shared_kv_layers": self.layers - self.cached,
            "embedding_length_per_layer_input": self.ple,
            "rope.freq_base_swa": self.rope.number("sliding_attention.rope_theta", 1e4),
            "final_logit_softcapping": config.number("final_logit_softcapping", 0.0),
        }
        for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
            keys |= {key: wide, f"{key}_swa": narrow}
        if self.has_experts:
            names = {"count": "num_experts", "used_count": "top_k_experts"}
            names["feed_forward_length"] = "moe_intermediate_size"
            keys |= {f"expert_{key}": size(config, name) for key, name in names.items()}
        return keys

    def layer(self, index: int) -> dict[str, Source]:
        sizes = self if self.slides[index] else self.full
        absent = () if self.slides[index] or self.full_has_values else ("attn_v",)
        layer = {
            name: source
            for name, source in (sizes.attention() | sizes.head_norms()).items()
            if not name.startswith(absent if index < self.cached else ("attn_k", "attn_v"))
        }
        layer |= self.sandwich_norms() | self.gated_mlp(self.ffn_of(index))
        layer["layer_output_scale.weight"] = Source("layer_scalar", (1,))
        if self.ple:
            layer |= linear("inp_gate", "per_layer_input_gate", self.ple, self.width)
            layer |= linear("proj", "per_layer_projection", self.width, self.ple)
            layer |= self.named_norms({"post_norm": "post_per_layer_input_norm"})
        return layer | (self.experts() if self.has_experts else {})

    def experts(self) -> dict[str, Source]:
        count, inner = size(self.config, "num_experts"), size(self.config, "moe_intermediate_size")
        norms = "pre_{}_2", "post_{}_1", "post_{}_2"
        return self.named_norms({x.format("ffw_norm"): x.format("feedforward_layernorm") for x in norms}) | {
            "ffn_gate_inp.weight": Source("router.proj.weight", (count, self.width), keep_f32=True),
            "ffn_gate_inp.scale": Source("router.scale", (self.width,)),
            "ffn_gate_up_exps.weight": Source("experts.gate_up_proj", (count, 2 * inner, self.width)),
            "ffn_down_exps.weight": Source("experts.down_proj", (count, self.width, inner)),
            "ffn_down_exps.scale": Source("router.per_expert_scale", (count,)),
        }
