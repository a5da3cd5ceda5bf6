"""Converts the models with multi-head latent attention: DeepSeek V2 and V3, and GLM-4.7-Flash."""

from typing import Any

from torch import Tensor

from ringlet.convert.glm4moe import MTP_COPIES
from ringlet.convert.moe import DeepSeekMoeDecoder
from ringlet.convert.recipe import Recipe, Source, layer_types, linear, require, size
from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.models.layers.moe import SOFTMAX


def recipe(config: Metadata) -> Recipe:
    require(config, "deepseek2", scoring_func="sigmoid")
    return LatentDecoder(config).recipe()


def v2(config: Metadata) -> Recipe:
    """Convert V2, whose router takes a softmax, has no bias, and is never renormalized."""
    require(config, "deepseek2", topk_method="greedy", scoring_func="softmax")
    plain = LatentDecoder(config.amended(n_group=1, topk_group=1, norm_topk_prob=False)).recipe()
    sources = {name: x for name, x in plain.sources.items() if not name.endswith("exp_probs_b.bias")}
    return Recipe("deepseek2", plain.hyperparameters | {"expert_gating_func": SOFTMAX}, sources)


class LatentDecoder(DeepSeekMoeDecoder):
    def __init__(self, config: Metadata) -> None:
        super().__init__(config)
        require(config, "deepseek2", rope_interleave=True, moe_layer_freq=1)
        self.rank, self.query_rank = size(config, "kv_lora_rank"), config.integer("q_lora_rank", 0)
        self.plain, self.turned = size(config, "qk_nope_head_dim"), size(config, "qk_rope_head_dim")
        self.values = size(config, "v_head_dim")
        if config.text("model_type") == "glm4_moe_lite":
            self.dense_layers = self.count_dense_layers() if "mlp_layer_types" in config else 1

    def count_dense_layers(self) -> int:
        kinds = layer_types(self, "mlp_layer_types", "dense", "sparse")
        if kinds != sorted(kinds):
            raise ModelError("GGUF cannot hold a dense layer after one with experts; use another model.")
        return kinds.count("dense")

    def recipe(self) -> Recipe:
        layer = self.norms() | self.latent_attention()
        sources = self.sources([layer | self.feed_forward_of(index) for index in range(self.layers)])
        mtp_block = self.mtp_block(layer | self.feed_forward())
        return Recipe("deepseek2", self.hyperparameters(), sources, skipped=MTP_COPIES, mtp_block=mtp_block)

    def hyperparameters(self) -> dict[str, Any]:
        keys = super().hyperparameters() | self.rope_scaling()
        if multiplier := self.rope.number("mscale_all_dim", 0.0):
            require(self.rope, "deepseek2", mscale=multiplier)
            keys.pop("rope.scaling.attn_factor", None)
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * multiplier
        return keys | {
            "attention.head_count_kv": 1,  # These three describe the cache.
            "attention.key_length": self.rank + self.turned,
            "attention.value_length": self.rank,
            "attention.key_length_mla": self.plain + self.turned,
            "attention.value_length_mla": self.values,
            "attention.kv_lora_rank": self.rank,
            "attention.q_lora_rank": self.query_rank,
            "rope.dimension_count": self.turned,
        }

    def latent_attention(self) -> dict[str, Source]:
        heads, width, rank, biased = self.heads, self.width, self.rank, self.config.flag("attention_bias")
        height, both = heads * (self.plain + self.turned), (heads * (self.plain + self.values), rank)
        sources = linear("attn_q", "q_proj", height, width)
        if self.query_rank:
            sources = linear("attn_q_a", "q_a_proj", self.query_rank, width, biased)
            sources["attn_q_a_norm.weight"] = Source("q_a_layernorm.weight", (self.query_rank,))
            sources |= linear("attn_q_b", "q_b_proj", height, self.query_rank)
        sources |= {
            **linear("attn_kv_a_mqa", "kv_a_proj_with_mqa", rank + self.turned, width, biased),
            "attn_kv_a_norm.weight": Source("kv_a_layernorm.weight", (rank,)),
            "attn_k_b.weight": Source(
                "kv_b_proj.weight", (heads, rank, self.plain), self.k_b, stored_shape=both
            ),
            "attn_v_b.weight": Source(
                "kv_b_proj.weight", (heads, self.values, rank), self.v_b, stored_shape=both
            ),
            **linear("attn_output", "o_proj", width, heads * self.values, biased),
        }
        return {name: source.under("self_attn.") for name, source in sources.items()}

    def k_b(self, both: Tensor) -> Tensor:
        return both.view(self.heads, -1, self.rank)[:, : self.plain].mT

    def v_b(self, both: Tensor) -> Tensor:
        return both.view(self.heads, -1, self.rank)[:, self.plain :]
