"""Gemma 3: a norm on both sides of each branch, GELU, and a sliding window in five layers of six."""

from ringlet.graph.ops.attention import Rope
from ringlet.graph.trace import Rows, Tracer, geglu, norm, scale, soft_cap
from ringlet.models.layers.decoder import Decoder
from ringlet.models.layers.rope import inverse_frequencies
from ringlet.models.layers.tensors import Tensors
from ringlet.weights import WeightFile


def score_divisor(layers: int, width: int, heads: int, head_dim: int) -> int:
    """Return the number whose root divides the scores. No GGUF key holds it; 62 layers identify the 27B."""
    return max(width // heads, 1) if layers == 62 else head_dim


class Gemma3(Decoder):
    qk_norm = True

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.window, self.global_rope = self.read_window(), self.read_rope(adjacent=False)
        frequencies = inverse_frequencies(self.rope_base("rope.freq_base_swa"), self.rope_dims())
        self.local_rope = Rope(self.head_dim, frequencies, adjacent=False)
        self.score_scale = score_divisor(self.depth, self.width, self.heads, self.head_dim) ** -0.5

    def embed(self, tokens: Tracer) -> Rows:
        return scale(super().embed(tokens), self.width**0.5)

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        def normed(name: str, x: Rows) -> Rows:
            return norm(x, w.gain(name, self.width))

        window = self.window if self.slides(index, 6) else None
        rope = self.local_rope if window else self.global_rope
        options = {"scale": self.score_scale, "window": window, "ranged": self.sees}
        attended = self.self_attention(w, normed("attn_norm", x), rope, **options)
        x += normed("post_attention_norm", attended)
        return x + normed("post_ffw_norm", self.feed_forward(w, normed("ffn_norm", x), geglu))

    def head(self, x: Rows) -> Rows:
        return soft_cap(super().head(x), self.keys.number("final_logit_softcapping", 0.0))
