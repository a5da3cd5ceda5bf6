"""ModernBERT: a LayerNorm before each branch, a gated GELU, and a window in two layers of three."""

import numpy as np

from ringlet.graph.ops.attention import Rope
from ringlet.graph.ops.elementwise import BinaryOp, Elementwise
from ringlet.graph.ops.gelu import Gelu
from ringlet.graph.trace import Rows, Tracer, apply, columns, swiglu
from ringlet.models.layers.encoder import Encoder
from ringlet.models.layers.linear import project
from ringlet.models.layers.pooling import Pooling
from ringlet.models.layers.rope import inverse_frequencies
from ringlet.models.layers.tensors import Tensors
from ringlet.weights import WeightFile


def exact_geglu(gate: Rows, up: Rows) -> Rows:
    return apply(Elementwise(BinaryOp.MULTIPLY), apply(Gelu(), gate), up)


GATINGS = {"gelu": exact_geglu, "silu": swiglu}


class ModernBert(Encoder):
    classifier_pooling = Pooling.MEAN

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.window, self.global_rope = self.read_window(), self.read_rope(adjacent=False)
        frequencies = inverse_frequencies(self.rope_base("rope.freq_base_swa"), self.rope_dims())
        self.local_rope = Rope(self.head_dim, frequencies, adjacent=False)
        activation = self.keys.text("hidden_activation", "gelu")
        self.require(activation in GATINGS, f"the activation {activation!r}")
        self.gating = GATINGS[activation]

    def embed(self, tokens: Tracer) -> Rows:
        return self.layer_norm(self.tensors, "token_embd_norm", super().embed(tokens))

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        window, inner = self.window if self.slides(index, 3) else None, self.ffn_width
        rope = self.local_rope if window else self.global_rope
        x += self.self_attention(w, self.layer_norm(w, "attn_norm", x) if index else x, rope, window=window)
        both = project(self.layer_norm(w, "ffn_norm", x), w.projection("ffn_up", 2 * inner, self.width))
        gated = self.gating(columns(both, 0, inner), columns(both, inner, inner))
        return x + project(gated, w.projection("ffn_down", self.width, inner))

    def slides(self, index: int, period: int) -> bool:
        """Tell whether a layer has a window. Here a period starts with its global layer."""
        listed = isinstance(self.keys.get("attention.sliding_window_pattern"), np.ndarray)
        return super().slides(index if listed else index - 1, period)

    def final_norm(self, x: Rows) -> Rows:
        return self.layer_norm(self.tensors, "output_norm", x)

    def classify(self, x: Rows) -> Rows:
        w, activation = self.tensors, self.keys.text("classifier.activation", "gelu")
        self.require(activation == "gelu", f"the classifier's activation {activation!r}")
        hidden = apply(Gelu(), project(x, w.projection("cls", self.width, self.width)))
        return self.score(self.layer_norm(w, "cls.norm", hidden))
