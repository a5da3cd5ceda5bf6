"""Converts Qwen3.5 and Qwen3-Next: Gated DeltaNet layers, with gated attention at a fixed interval."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from ringlet.convert.moe import SharedExpertDecoder
from ringlet.convert.recipe import Decoder, Recipe, Source, full_attention_period, plus_one, require, size
from ringlet.errors import ModelError
from ringlet.gguf import Metadata


def recipe(config: Metadata) -> Recipe:
    return _recipe("qwen35", Decoder(config), DeltaNet.of(config))


def qwen3next(config: Metadata) -> Recipe:
    require(config, "qwen3next", decoder_sparse_step=1, mlp_only_layers=[])
    whole = _recipe("qwen3next", SharedExpertDecoder(config), GroupedDeltaNet.of(config))
    keys = {key: value for key, value in whole.hyperparameters.items() if key != "rope.dimension_sections"}
    return replace(whole, hyperparameters=keys)


def with_experts(config: Metadata) -> Recipe:
    return _recipe("qwen35moe", SharedExpertDecoder(config), DeltaNet.of(config))


def hyperparameters(model: Decoder, delta: "DeltaNet") -> dict[str, Any]:
    config = model.config
    interval = full_attention_period(model, size(config, "full_attention_interval", 4))
    return (
        model.hyperparameters()
        | model.rope_scaling()
        | {
            "rope.dimension_count": int(model.head_size * model.rope.number("partial_rotary_factor", 0.25)),
            "rope.dimension_sections": model.mrope_sections([11, 11, 10]),
            "full_attention_interval": interval,
            "ssm.conv_kernel": delta.taps,
            "ssm.state_size": delta.head_size,
            "ssm.group_count": delta.key_heads,
            "ssm.time_step_rank": delta.value_heads,
            "ssm.inner_size": delta.value_heads * delta.head_size,
        }
    )


def _recipe(architecture: str, model: Decoder, delta: "DeltaNet") -> Recipe:
    keys = hyperparameters(model, delta)
    interval = keys["full_attention_interval"]
    norms = {  # these multiply by 1 + w; only the delta rule's gated norm multiplies by plain w
        "attn_norm.weight": Source("input_layernorm.weight", (model.width,), plus_one),
        "post_attention_norm.weight": Source("post_attention_layernorm.weight", (model.width,), plus_one),
    }
    layers = [
        norms
        | (delta.sources(model.width) if (index + 1) % interval else attention(model))
        | model.feed_forward()
        for index in range(model.layers)
    ]
    return Recipe(
        architecture,
        keys,
        model.sources(layers, norm=plus_one),
        skipped=("model.visual.*", "mtp.*"),
        mtp_block=_mtp_block(model, norms | attention(model) | model.feed_forward()),
    )


def _mtp_block(model: Decoder, layer: dict[str, Source]) -> dict[str, Source]:
    width = model.width
    sources = {name: source.under("layers.0.") for name, source in layer.items()} | {
        "nextn.eh_proj.weight": Source("fc.weight", (width, 2 * width)),
        "nextn.enorm.weight": Source("pre_fc_norm_embedding.weight", (width,), plus_one),
        "nextn.hnorm.weight": Source("pre_fc_norm_hidden.weight", (width,), plus_one),
        "nextn.shared_head_norm.weight": Source("norm.weight", (width,), plus_one),
    }
    return {f"blk.{model.layers}.{name}": source.under("mtp.") for name, source in sources.items()}


def attention(model: Decoder) -> dict[str, Source]:
    width, queries, keys = model.width, model.heads * model.head_size, model.kv_heads * model.head_size
    return {
        "attn_q.weight": Source("self_attn.q_proj.weight", (2 * queries, width)),  # queries and gates
        "attn_k.weight": Source("self_attn.k_proj.weight", (keys, width)),
        "attn_v.weight": Source("self_attn.v_proj.weight", (keys, width)),
        **model.head_norms(plus_one),
        "attn_output.weight": Source("self_attn.o_proj.weight", (width, queries)),
    }


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    head_size: int
    taps: int

    @classmethod
    def of(cls, config: Metadata) -> Self:
        key_heads, value_heads = size(config, "linear_num_key_heads"), size(config, "linear_num_value_heads")
        if value_heads % key_heads:
            raise ModelError(
                f"{value_heads} value heads cannot share {key_heads} key heads; check config.json."
            )
        head_size = size(config, "linear_key_head_dim")
        if head_size != size(config, "linear_value_head_dim"):
            raise ModelError(
                "GGUF has one size for linear key and value heads; use a model where they agree."
            )
        return cls(key_heads, value_heads, head_size, taps=size(config, "linear_conv_kernel_dim"))

    def sources(self, width: int) -> dict[str, Source]:
        heads, values = self.value_heads, self.value_heads * self.head_size
        channels = 2 * self.key_heads * self.head_size + values
        tile, tile_v = self.tile, self.tile_v
        return {
            "attn_qkv.weight": Source("linear_attn.in_proj_qkv.weight", (channels, width), tile_v),
            "attn_gate.weight": Source("linear_attn.in_proj_z.weight", (values, width), tile),
            "ssm_beta.weight": Source("linear_attn.in_proj_b.weight", (heads, width), tile, keep_f32=True),
            "ssm_alpha.weight": Source("linear_attn.in_proj_a.weight", (heads, width), tile, keep_f32=True),
            "ssm_conv1d.weight": Source(
                "linear_attn.conv1d.weight", (channels, self.taps), tile_v, keep_f32=True
            ),
            "ssm_a": Source("linear_attn.A_log", (heads,), lambda log: -tile(log).float().exp()),
            "ssm_dt.bias": Source("linear_attn.dt_bias", (heads,), tile),
            "ssm_norm.weight": Source("linear_attn.norm.weight", (self.head_size,)),
            "ssm_out.weight": Source("linear_attn.out_proj.weight", (width, values), lambda w: tile(w.T).T),
        }

    def tile(self, rows: Tensor) -> Tensor:
        """Reorder value heads from the checkpoint's [key head, repeat] to GGUF's [repeat, key head]."""
        repeats = self.value_heads // self.key_heads
        return rows.reshape(self.key_heads, repeats, -1).transpose(0, 1).reshape(rows.shape)

    def tile_v(self, qkv: Tensor) -> Tensor:
        v_start = 2 * self.key_heads * self.head_size
        return torch.cat([qkv[:v_start], self.tile(qkv[v_start:])])


class GroupedDeltaNet(DeltaNet):
    """Qwen3-Next keeps the checkpoint's order of value heads, and joins its projections by key head."""

    def sources(self, width: int) -> dict[str, Source]:
        sources = super().sources(width)
        values = self.value_heads // self.key_heads * self.head_size
        sizes = [self.head_size, self.head_size, values, values]  # one key head's q, k, v and z

        def taken(name: str, parts: slice) -> Source:
            def transform(w: Tensor) -> Tensor:
                pieces = w.view(self.key_heads, -1, width).split_with_sizes(sizes, 1)[parts]
                return torch.cat([piece.flatten(0, 1) for piece in pieces])

            stored = self.key_heads * sum(sizes), width
            return Source(
                "linear_attn.in_proj_qkvz.weight", sources[name].shape, transform, stored_shape=stored
            )

        del sources["ssm_beta.weight"], sources["ssm_alpha.weight"]
        return sources | {
            "attn_qkv.weight": taken("attn_qkv.weight", slice(3)),
            "attn_gate.weight": taken("attn_gate.weight", slice(3, 4)),
            "ssm_ba.weight": Source(
                "linear_attn.in_proj_ba.weight", (2 * self.value_heads, width), keep_f32=True
            ),
        }

    def tile(self, rows: Tensor) -> Tensor:
        return rows
