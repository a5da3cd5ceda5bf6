"""gpt-oss: experts with a clamped SwiGLU, attention sinks, and a sliding window in every other layer."""

from ringlet.graph.trace import Rows, clamped_swiglu, norm
from ringlet.models.layers.moe import MoeDecoder
from ringlet.models.layers.tensors import Tensors
from ringlet.weights import WeightFile


class GptOss(MoeDecoder):
    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.window = self.read_window()
        self.require(self.window is not None, "no attention.sliding_window")
        self.rope = self.read_rope(adjacent=False, whole_pairs=False)  # As trained; llama.cpp rounds.

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        window, sinks = None if index % 2 else self.window, w.floats("attn_sinks.weight", self.heads)
        normed = norm(x, w.gain("attn_norm", self.width))
        x += self.self_attention(w, normed, self.rope, window=window, sinks=sinks)
        return x + self.feed_forward(w, norm(x, w.gain("post_attention_norm", self.width)), clamped_swiglu)
