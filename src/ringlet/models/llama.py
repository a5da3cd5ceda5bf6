"""Llama, and the models that share its layers: SmolLM, Mistral."""

from ringlet.graph.trace import Rows, norm
from ringlet.models.layers.decoder import Decoder
from ringlet.models.layers.tensors import Tensors
from ringlet.weights import WeightFile


class Llama(Decoder):
    adjacent_pairs = True  # RoPE rotates neighbouring columns.
    ffn_norm = "ffn_norm"  # the name of the norm before the feed-forward layer

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.rope = self.read_rope(adjacent=self.adjacent_pairs)

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        x += self.attention(index, w, norm(x, w.gain("attn_norm", self.width)))
        return x + self.feed_forward(w, norm(x, w.gain(self.ffn_norm, self.width)))

    def attention(self, index: int, w: Tensors, x: Rows) -> Rows:
        return self.self_attention(w, x, self.rope)
