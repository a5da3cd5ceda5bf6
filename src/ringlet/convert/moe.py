"""Converts mixture-of-experts (MoE) feed-forward layers."""

from dataclasses import replace
from typing import Any

from ringlet.convert.recipe import Decoder, Source, linear, size
from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.models.layers.moe import SIGMOID


def half_of(name: str, shape: tuple[int, ...], index: int) -> Source:
    """Take the first or the last half of the rows of a matrix, or of each of several stacked ones."""
    both = *shape[:-2], 2 * shape[-2], shape[-1]
    return Source(name, shape, lambda w: w.chunk(2, -2)[index], stored_shape=both)


class MoeDecoder(Decoder):
    """A MoE decoder, whose checkpoint has either a tensor per expert or one fused `gate_up_proj`."""

    ffn_key = "moe_intermediate_size"
    module, names = "mlp", ("gate_proj", "up_proj", "down_proj")  # names in the per-expert layout
    always_renormalizes = True

    def __init__(self, config: Metadata) -> None:
        super().__init__(config)
        spellings = "num_experts", "n_routed_experts"
        self.experts = size(config, next((key for key in spellings if key in config), "num_local_experts"))
        self.top_k = size(config, "num_experts_per_tok")
        if self.always_renormalizes and not config.flag("norm_topk_prob", True):
            raise ModelError(
                "GGUF always scales the chosen experts' weights to 1; use a model with norm_topk_prob."
            )

    def hyperparameters(self) -> dict[str, Any]:
        own = {"count": self.experts, "used_count": self.top_k, "feed_forward_length": self.ffn}
        return super().hyperparameters() | {f"expert_{key}": value for key, value in own.items()}

    def feed_forward(self) -> dict[str, Source]:
        router = Source("mlp.gate.weight", (self.experts, self.width), keep_f32=True)
        wide, narrow = (self.experts, self.ffn, self.width), (self.experts, self.width, self.ffn)
        gate, up, down = (f"{self.module}.experts.{name}.weight" for name in self.names)
        halves = [half_of("mlp.experts.gate_up_proj", wide, index) for index in (0, 1)]
        return {
            "ffn_gate_inp.weight": replace(router, name=f"{self.module}.gate.weight", alternative=router),
            "ffn_gate_exps.weight": Source(gate, wide, alternative=halves[0]),
            "ffn_up_exps.weight": Source(up, wide, alternative=halves[1]),
            "ffn_down_exps.weight": Source(down, narrow, alternative=Source("mlp.experts.down_proj", narrow)),
        }


class Mixtral(MoeDecoder):
    ffn_key = "intermediate_size"
    module, names = "block_sparse_moe", ("w1", "w3", "w2")


class SharedExpertDecoder(MoeDecoder):
    """A MoE decoder with a gated shared expert, which every token passes through."""

    def __init__(self, config: Metadata) -> None:
        super().__init__(config)
        self.shared = size(config, "shared_expert_intermediate_size")

    def hyperparameters(self) -> dict[str, Any]:
        return super().hyperparameters() | {"expert_shared_feed_forward_length": self.shared}

    def feed_forward(self) -> dict[str, Source]:
        gate = {"ffn_gate_inp_shexp.weight": Source("mlp.shared_expert_gate.weight", (self.width,))}
        return super().feed_forward() | gate | self.gated_mlp(self.shared, "mlp.shared_expert", "_shexp")


class DeepSeekMoeDecoder(MoeDecoder):
    """MoE as DeepSeek V3 and GLM have it: dense layers first, a sigmoid router, and shared experts."""

    always_renormalizes = False

    def __init__(self, config: Metadata) -> None:
        super().__init__(config)
        self.dense_ffn, self.shared = size(config, "intermediate_size"), size(config, "n_shared_experts")
        self.dense_layers = config.integer("first_k_dense_replace", 0)

    def hyperparameters(self) -> dict[str, Any]:
        return super().hyperparameters() | {
            "feed_forward_length": self.dense_ffn,
            "leading_dense_block_count": self.dense_layers,
            "expert_shared_count": self.shared,
            "expert_gating_func": SIGMOID,
            "expert_group_count": size(self.config, "n_group", 1),
            "expert_group_used_count": size(self.config, "topk_group", 1),
            "expert_weights_norm": self.config.flag("norm_topk_prob"),
            "expert_weights_scale": self.config.number("routed_scaling_factor"),
        }

    def feed_forward(self) -> dict[str, Source]:
        bias = {"exp_probs_b.bias": Source("mlp.gate.e_score_correction_bias", (self.experts,))}
        shared = self.gated_mlp(self.shared * self.ffn, "mlp.shared_experts", "_shexp")
        return super().feed_forward() | bias | shared

    def feed_forward_of(self, index: int) -> dict[str, Source]:
        return self.gated_mlp(self.dense_ffn) if index < self.dense_layers else self.feed_forward()

    def mtp_block(self, layer: dict[str, Source]) -> dict[str, Source]:
        """Return the MTP block, which the checkpoint holds as one more layer."""
        norms = {"nextn.enorm": "enorm", "nextn.hnorm": "hnorm", "nextn.shared_head_norm": "shared_head.norm"}
        sources = (
            layer | self.named_norms(norms) | linear("nextn.eh_proj", "eh_proj", self.width, 2 * self.width)
        )
        return {
            f"blk.{self.layers}.{name}": x.under(f"model.layers.{self.layers}.")
            for name, x in sources.items()
        }
