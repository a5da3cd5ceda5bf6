"""Converts Granite, which is Llama with four factors, and its mixtures of experts."""

from typing import Any

from ringlet.convert.llama import like_llama
from ringlet.convert.moe import MoeDecoder, half_of
from ringlet.convert.recipe import Decoder, Recipe, Source
from ringlet.gguf import Metadata

FACTORS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def recipe(config: Metadata) -> Recipe:
    return like_llama(Decoder(config), "granite", factors(config))


def with_experts(config: Metadata) -> Recipe:
    return like_llama(GraniteMoe(config), "granitemoe", factors(config))


def factors(config: Metadata) -> dict[str, float]:
    return {key: config.number(name) for key, name in FACTORS.items()}


class GraniteMoe(MoeDecoder):
    """The experts, and any shared one, have their gate and up projections in one `input_linear`."""

    ffn_key = "intermediate_size"

    def __init__(self, config: Metadata) -> None:
        super().__init__(config)
        self.shared = config.integer("shared_intermediate_size", 0)

    def hyperparameters(self) -> dict[str, Any]:
        shared = {"expert_shared_feed_forward_length": self.shared} if self.shared else {}
        return super().hyperparameters() | shared

    def feed_forward(self) -> dict[str, Source]:
        router = Source("block_sparse_moe.router.layer.weight", (self.experts, self.width), keep_f32=True)
        routed = fused_mlp("block_sparse_moe", "_exps", self.ffn, self.width, self.experts)
        shared = fused_mlp("shared_mlp", "_shexp", self.shared, self.width) if self.shared else {}
        return {"ffn_gate_inp.weight": router} | routed | shared


def fused_mlp(module: str, suffix: str, inner: int, width: int, *experts: int) -> dict[str, Source]:
    gate, up = (half_of(f"{module}.input_linear.weight", (*experts, inner, width), i) for i in (0, 1))
    down = Source(f"{module}.output_linear.weight", (*experts, width, inner))
    return {f"ffn_gate{suffix}.weight": gate, f"ffn_up{suffix}.weight": up, f"ffn_down{suffix}.weight": down}
