"""Gemma 3: a norm on both sides of each branch, GELU, and a sliding window in five layers of six."""

import numpy as np

from ringlet.graph.trace import Rows, Tape, geglu, norm, scale, soft_cap
from ringlet.models import rope
from ringlet.models.decoder import Decoder
from ringlet.models.tensors import Tensors
from ringlet.ops.flash_attention import Attention, Rope
from ringlet.weights import WeightFile


def score_divisor(layers: int, width: int, heads: int, head_dim: int) -> int:
    """Scores are divided by its root. No key holds it: the 27B, which differs, is known by its depth."""
    return max(width // heads, 1) if layers == 62 else head_dim


class Gemma3(Decoder):
    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.window, self.far_rope = self.read_window(), self.read_rope(adjacent=False)
        self.near_rope = Rope(rope.frequencies(self.rope_base("rope.freq_base_swa"), self.rope_dims()), False)
        self.score_scale = score_divisor(self.depth, self.width, self.heads, self.head_dim) ** -0.5

    def embed(self, tokens: Tape) -> Rows:
        return scale(super().embed(tokens), self.width**0.5)

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        def normed(name: str, x: Rows) -> Rows:
            return norm(x, w.gain(name, self.width))

        attended = self.self_attention(w, normed("attn_norm", x), self.attention(index, w))
        x += normed("post_attention_norm", attended)
        return x + normed("post_ffw_norm", self.feed_forward(w, normed("ffn_norm", x), geglu))

    def head(self, x: Rows) -> Rows:
        return soft_cap(super().head(x), self.keys.number("final_logit_softcapping", 0.0))

    def attention(self, index: int, w: Tensors) -> Attention:
        d, window = self.head_dim, self.window if self.slides(index) else None
        return Attention(
            self.heads, self.kv_heads, d, self.near_rope if window else self.far_rope,
            w.gain("attn_q_norm", d), w.gain("attn_k_norm", d), scale=self.score_scale, window=window,
        )  # fmt: skip

    def slides(self, index: int) -> bool:
        """The pattern is a period, or a flag for each layer."""
        key = "attention.sliding_window_pattern"
        if isinstance(flags := self.keys.get(key), np.ndarray) and len(flags) == self.depth:
            return bool(flags[index])
        return (index + 1) % self.size(key, 6) > 0
