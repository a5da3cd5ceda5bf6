"""Granite: Llama's layers, with factors on the embedding, the scores, each branch and the logits."""

from ringlet.graph.trace import Rows, Tracer, norm, scale
from ringlet.models.layers.moe import MoeDecoder
from ringlet.models.layers.tensors import Tensors
from ringlet.models.llama import Llama


class Granite(Llama):
    def factor(self, key: str) -> float:
        return self.keys.number(key, 0.0) or 1.0

    def embed(self, tokens: Tracer) -> Rows:
        return scale(super().embed(tokens), self.factor("embedding_scale"))

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        residual = self.factor("residual_scale")
        x += scale(self.attention(index, w, norm(x, w.gain("attn_norm", self.width))), residual)
        return x + scale(self.feed_forward(w, norm(x, w.gain("ffn_norm", self.width))), residual)

    def attention(self, index: int, w: Tensors, x: Rows) -> Rows:
        rope = (
            self.rope if self.keys.flag("rope.scaling.finetuned", True) else None
        )  # Granite's switch for RoPE
        return self.self_attention(w, x, rope, scale=self.keys.number("attention.scale", 0.0) or None)

    def head(self, x: Rows) -> Rows:
        return scale(super().head(x), 1 / self.factor("logit_scale"))


class GraniteMoe(MoeDecoder, Granite):
    @property
    def shared_width(self) -> int:
        return self.keys.integer("expert_shared_feed_forward_length", 0)
