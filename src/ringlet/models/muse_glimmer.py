"""Muse Glimmer: a norm on both sides of each branch, gated attention, and RoPE only in sliding layers."""

from dataclasses import replace

from ringlet.graph.trace import Rows, Tracer, norm, scale, sigmoid_gate, soft_cap
from ringlet.models.layers.linear import project
from ringlet.models.layers.tensors import Tensors
from ringlet.models.llama import Llama

POST_NORM_EPS = 1e-8  # No GGUF key holds this.


class MuseGlimmer(Llama):
    qk_norm = True

    def embed(self, tokens: Tracer) -> Rows:
        return norm(super().embed(tokens), self.unit_gain(self.width))

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        def post_norm(name: str, x: Rows) -> Rows:
            return norm(x, replace(w.gain(name, self.width), eps=POST_NORM_EPS))

        x += post_norm(
            "post_attention_norm", self.attention(index, w, norm(x, w.gain("attn_norm", self.width)))
        )
        return x + post_norm("post_ffw_norm", self.feed_forward(w, norm(x, w.gain("ffn_norm", self.width))))

    def attention(self, index: int, w: Tensors, x: Rows) -> Rows:
        rope, window = (self.rope, self.read_window()) if self.slides(index, 4) else (None, None)
        attended = self.attend(w, *self.qkv(w, x), rope, window=window)
        gate = project(x, w.projection("attn_gate", attended.width, self.width))
        return project(sigmoid_gate(gate, attended), w.projection("attn_output", self.width, attended.width))

    def head(self, x: Rows) -> Rows:
        logits = scale(super().head(x), self.keys.number("logit_scale"))
        return soft_cap(logits, self.keys.number("final_logit_softcapping", 0.0))
