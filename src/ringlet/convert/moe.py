"""Converts mixture-of-experts (MoE) feed-forward layers."""

from dataclasses import replace
from typing import Any

from ringlet.convert.recipe import Decoder, Source, size
from ringlet.errors import ModelError
from ringlet.gguf import Metadata


class MoeDecoder(Decoder):
    """A MoE decoder, whose checkpoint has either a tensor per expert or one fused `gate_up_proj`."""

    ffn_key = "moe_intermediate_size"
    module, names = "mlp", ("gate_proj", "up_proj", "down_proj")  # names in the per-expert layout

    def __init__(self, config: Metadata) -> None:
        super().__init__(config)
        self.experts = size(config, "num_experts" if "num_experts" in config else "num_local_experts")
        self.top_k = size(config, "num_experts_per_tok")
        if not config.flag("norm_topk_prob", True):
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

        def half(index: int) -> Source:
            both = self.experts, 2 * self.ffn, self.width
            return Source("mlp.experts.gate_up_proj", wide, lambda w: w.chunk(2, 1)[index], stored_shape=both)

        return {
            "ffn_gate_inp.weight": replace(router, name=f"{self.module}.gate.weight", alternative=router),
            "ffn_gate_exps.weight": Source(gate, wide, alternative=half(0)),
            "ffn_up_exps.weight": Source(up, wide, alternative=half(1)),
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
        return super().feed_forward() | {
            "ffn_gate_inp_shexp.weight": Source("mlp.shared_expert_gate.weight", (self.width,)),
            "ffn_gate_shexp.weight": Source("mlp.shared_expert.gate_proj.weight", (self.shared, self.width)),
            "ffn_up_shexp.weight": Source("mlp.shared_expert.up_proj.weight", (self.shared, self.width)),
            "ffn_down_shexp.weight": Source("mlp.shared_expert.down_proj.weight", (self.width, self.shared)),
        }
