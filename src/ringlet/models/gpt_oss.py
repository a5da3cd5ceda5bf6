"""gpt-oss: experts with a clamped SwiGLU, attention sinks, and a sliding window in every other layer."""

from ringlet.graph.trace import Rows, clamped_swiglu, norm
from ringlet.models.mixture import Mixture
from ringlet.models.tensors import Tensors
from ringlet.ops.flash_attention import Attention
from ringlet.weights import WeightFile


class GptOss(Mixture):
    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.window = self.read_window()
        self.require(self.window is not None, "no attention.sliding_window")
        self.rope = self.read_rope(adjacent=False, whole_pairs=False)  # as trained; llama.cpp rounds

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        op = Attention(
            self.heads, self.kv_heads, self.head_dim, self.rope,
            window=None if index % 2 else self.window, sinks=w.floats("attn_sinks.weight", self.heads),
        )  # fmt: skip
        x += self.self_attention(w, norm(x, w.gain("attn_norm", self.width)), op)
        return x + self.feed_forward(w, norm(x, w.gain("post_attention_norm", self.width)), clamped_swiglu)
