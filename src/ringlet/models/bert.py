"""BERT, RoBERTa, XLM-R and Nomic's BERT: encoders with a LayerNorm after each branch."""

from functools import cached_property

from ringlet.graph.ops.attention import Rope
from ringlet.graph.ops.gelu import Gelu
from ringlet.graph.ops.matmul import Embed
from ringlet.graph.trace import Rows, Tracer, add_bias, apply, soft_cap
from ringlet.models.layers.encoder import Encoder
from ringlet.models.layers.linear import project
from ringlet.models.layers.tensors import Tensors
from ringlet.progress import note


class NomicBert(Encoder):
    """Nomic's BERT has RoPE and SwiGLU."""

    @cached_property
    def rope(self) -> Rope | None:
        return self.read_rope(adjacent=False)

    def embed(self, tokens: Tracer) -> Rows:
        return self.layer_norm(self.tensors, "token_embd_norm", *self.embeddings(tokens))

    def embeddings(self, tokens: Tracer) -> tuple[Rows, ...]:
        """Return the terms of the first hidden state."""
        w, x = self.tensors, super().embed(tokens)
        if "token_types" not in w:
            return (x,)
        if (types := self.rows_of("token_types")) == 1:
            return (add_bias(x, w.row("token_types", self.width).matrix.pieces[0].dequantize()[0].copy()),)
        return (x + tokens.apply(Embed(w.table("token_types", types, self.width).matrix, by="segments")),)

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        x = self.layer_norm(w, "attn_output_norm", x, self.self_attention(w, x, self.rope))
        return self.layer_norm(w, "layer_output_norm", x, self.mlp(w, x))

    def mlp(self, w: Tensors, x: Rows) -> Rows:
        return self.feed_forward(w, x)

    def final_norm(self, x: Rows) -> Rows:
        return x

    def classify(self, x: Rows) -> Rows:
        if "cls" not in self.tensors:
            note("The file lacks BERT's pooler, so its scores are not the model's; name the checkpoint.")
            return self.score(x)
        if "cls.output" not in self.tensors:
            return self.score(x, "cls")
        tanh = soft_cap(project(x, self.tensors.projection("cls", self.width, self.width)), 1)
        return self.score(tanh)


class Bert(NomicBert):
    """BERT has learned positions and GELU."""

    rope = None

    def embeddings(self, tokens: Tracer) -> tuple[Rows, ...]:
        table = self.tensors.table("position_embd", rows := self.rows_of("position_embd"), self.width)
        self.require(rows >= self.trained_context, "fewer positions than its context_length")
        return *super().embeddings(tokens), tokens.apply(Embed(table.matrix, by="positions"))

    def mlp(self, w: Tensors, x: Rows) -> Rows:
        inner = apply(Gelu(), project(x, w.projection("ffn_up", self.ffn_width, self.width)))
        return project(inner, w.projection("ffn_down", self.width, self.ffn_width))
