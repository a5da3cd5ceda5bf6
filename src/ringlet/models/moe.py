"""The mixture-of-experts variants of Llama (Mixtral), Qwen3 and Qwen3.5."""

from collections.abc import Sequence

from ringlet.graph.trace import Rows, swiglu
from ringlet.models.layers.decoder import Decoder
from ringlet.models.layers.linear import project
from ringlet.models.layers.moe import MoeDecoder
from ringlet.models.layers.tensors import Tensors
from ringlet.models.llama import Llama
from ringlet.models.qwen import Qwen3
from ringlet.models.qwen35 import Qwen35
from ringlet.weights import WeightFile


class Mixtral(MoeDecoder, Llama):
    pass


class Qwen3Moe(MoeDecoder, Qwen3):
    pass


class Qwen35Moe(MoeDecoder, Qwen35):
    def shared_expert(self, w: Tensors, x: Rows) -> Sequence[Rows]:
        inner = self.size("expert_shared_feed_forward_length")
        gate = project(x, w.projection("ffn_gate_shexp", inner, self.width))
        up = project(x, w.projection("ffn_up_shexp", inner, self.width))
        output = project(swiglu(gate, up), w.projection("ffn_down_shexp", self.width, inner))
        return project(x, w.row("ffn_gate_inp_shexp", self.width)), output


def llama_or_mixtral(file: WeightFile, context: int | None = None) -> Decoder:
    """Open Llama or Mixtral, both of which GGUF calls `llama`."""
    return (Mixtral if file.metadata.integer("llama.expert_count", 0) else Llama)(file, context)
