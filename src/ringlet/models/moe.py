"""The mixture-of-experts variants of Llama (Mixtral), Qwen3 and Qwen3.5."""

from collections.abc import Sequence

from ringlet.graph.trace import Rows
from ringlet.models.layers.linear import project
from ringlet.models.layers.moe import MoeDecoder
from ringlet.models.layers.tensors import Tensors
from ringlet.models.llama import Llama
from ringlet.models.qwen import Qwen3
from ringlet.models.qwen35 import Qwen35


class Mixtral(MoeDecoder, Llama):
    pass


class Qwen3Moe(MoeDecoder, Qwen3):
    pass


class Qwen35Moe(MoeDecoder, Qwen35):
    @property
    def shared_width(self) -> int:
        return self.size("expert_shared_feed_forward_length")

    def shared_expert(self, w: Tensors, x: Rows) -> Sequence[Rows]:
        output = super().shared_expert(w, x)
        return project(x, w.row("ffn_gate_inp_shexp", self.width)), *output
