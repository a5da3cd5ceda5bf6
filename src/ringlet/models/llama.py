"""Llama, and the models that share its layers: SmolLM, Mistral."""

from ringlet.graph.trace import Rows, attend, linear, norm
from ringlet.models.decoder import Decoder
from ringlet.models.tensors import Tensors
from ringlet.ops.flash_attention import Attention
from ringlet.weights import WeightFile


class Llama(Decoder):
    def __init__(self, file: WeightFile) -> None:
        super().__init__(file)
        self.rope = self.read_rope(adjacent=True)

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        x += self.attention(w, norm(x, w.gain("attn_norm", self.width)))
        return x + self.feed_forward(w, norm(x, w.gain("ffn_norm", self.width)))

    def attention(self, w: Tensors, x: Rows) -> Rows:
        wide, narrow = self.heads * self.head_dim, self.kv_heads * self.head_dim
        projections = w.matrices("attn_qkv", {"attn_q": wide, "attn_k": narrow, "attn_v": narrow}, self.width)
        q, k, v = (linear(x, matrix) for matrix in projections)
        attended = attend(Attention(self.heads, self.kv_heads, self.head_dim, self.rope), q, k, v)
        return linear(attended, w.matrix("attn_output", self.width, wide))
