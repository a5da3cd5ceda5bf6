"""SmolLM3: Llama's layers, of which every fourth has no RoPE."""

from ringlet.graph.trace import Rows
from ringlet.models.layers.tensors import Tensors
from ringlet.models.llama import Llama

NOPE_PERIOD = 4  # No GGUF key holds this.


class SmolLM3(Llama):
    def attention(self, index: int, w: Tensors, x: Rows) -> Rows:
        return self.self_attention(w, x, self.rope if (index + 1) % NOPE_PERIOD else None)
