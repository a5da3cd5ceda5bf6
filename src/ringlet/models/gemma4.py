"""Gemma 4: Gemma 3's layers, whose sizes vary. Small models share KV caches, and embed tokens per layer."""

from ringlet.graph.ops.attention import Attention, Rope
from ringlet.graph.ops.norm import RMSNormWeight
from ringlet.graph.trace import Rows, Tracer, apply, columns, concat, geglu, norm, scale, soft_cap
from ringlet.models.layers.decoder import MAX_HEAD_DIM, Decoder
from ringlet.models.layers.linear import look_up, project
from ringlet.models.layers.moe import MoeDecoder
from ringlet.models.layers.rope import inverse_frequencies
from ringlet.models.layers.tensors import Tensors
from ringlet.weights import WeightFile

PERIOD = 6  # of the layers with full attention, in a file that does not list them


class Gemma4(Decoder):
    listed_keys = ("attention.head_count_kv",)

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.window, self.global_rope = self.read_window(), self.read_rope(adjacent=False)
        dim = self.size("attention.key_length_swa")
        turned = self.size("rope.dimension_count_swa", dim)
        self.require(
            turned <= dim <= MAX_HEAD_DIM and turned % 2 == 0, f"RoPE over {turned} dimensions of {dim}"
        )
        self.local_rope = Rope(dim, inverse_frequencies(self.rope_base("rope.freq_base_swa"), turned), False)
        self.ple_width = self.keys.integer("embedding_length_per_layer_input", 0)
        self.cached_layers = self.depth - self.keys.integer("attention.shared_kv_layers", 0)
        if self.cached_layers != self.depth:
            self.require(2 <= self.cached_layers < self.depth, "more attention.shared_kv_layers than it can")
            sources = [self.slides(self.cached_layers - back, PERIOD) for back in (2, 1)]
            self.require(sources == [True, False], "shared KV caches that no sliding and full layer precede")
            self.last_stage_layers = self.depth - self.cached_layers + 2

    @property
    def stage_width(self) -> int:
        return self.width + self.depth * self.ple_width

    def embed(self, tokens: Tracer) -> Rows:
        return scale(super().embed(tokens), self.width**0.5)

    def layers(self, x: Rows, indices: range) -> Rows:
        """Run layers. The per-layer embeddings pass between stages, so only the first holds their table."""
        if not self.ple_width:
            return super().layers(x, indices)
        if x.width == self.width:
            embeddings = self.embed_per_layer(x)
        else:
            x, embeddings = columns(x, 0, self.width), columns(x, self.width, x.width - self.width)
        for index in indices:
            own = columns(embeddings, index * self.ple_width, self.ple_width)
            x = self.layer(index, self.tensors.of_layer(index), x, own)
        return x if indices.stop == self.depth else concat(x, embeddings)

    def embed_per_layer(self, x: Rows) -> Rows:
        w, total = self.tensors, self.depth * self.ple_width
        projected = scale(
            project(x, w.projection("per_layer_model_proj", total, self.width)), self.width**-0.5
        )
        looked_up = look_up(x.tracer, w.table("per_layer_token_embd", self.vocabulary, total))
        normed = norm(projected, w.gain("per_layer_proj_norm", self.ple_width))
        return scale(scale(looked_up, self.ple_width**0.5) + normed, 0.5**0.5)

    def layer(self, index: int, w: Tensors, x: Rows, embedding: Rows | None = None) -> Rows:
        x += self.normed(w, "post_attention_norm", self.attention(index, w, self.normed(w, "attn_norm", x)))
        x += self.normed(w, "post_ffw_norm", self.mlp(index, w, x))
        if embedding:
            gated = geglu(project(x, w.projection("inp_gate", self.ple_width, self.width)), embedding)
            x += self.normed(w, "post_norm", project(gated, w.projection("proj", self.width, self.ple_width)))
        return (
            scale(x, float(w.floats("layer_output_scale.weight", 1)[0])) if "layer_output_scale" in w else x
        )

    def attention(self, index: int, w: Tensors, x: Rows) -> Rows:
        slides = self.slides(index, PERIOD)
        rope, window = (self.local_rope, self.window) if slides else (self.global_rope, None)
        source = index if index < self.cached_layers else self.cached_layers - (2 if slides else 1)
        d, kv_heads = rope.dim, self.size_in_layer(source, "attention.head_count_kv", self.heads)
        self.require(self.heads % kv_heads == 0, "heads that its KV heads do not divide")
        heights = {"attn_q": self.heads * d, "attn_k": kv_heads * d, "attn_v": kv_heads * d}
        used = 1 if source != index else 3 if "attn_v" in w or "attn_qkv" in w else 2
        named = heights if "attn_qkv" in w else dict([*heights.items()][:used])
        q, *kv = (project(x, each) for each in w.projections("attn_qkv", named, self.width)[:used])
        inputs = [apply(rope, norm(q, w.gain("attn_q_norm", d)))]
        if kv:  # Without `attn_v`, the values come from the keys' projection.
            inputs += [apply(rope, norm(kv[0], w.gain("attn_k_norm", d))), norm(kv[-1], self.unit_gain(d))]
        else:
            w.skip("attn_k", "attn_v", "attn_k_norm")
        ranged = self.sees and slides  # A picture's tokens see each other only in the sliding layers.
        attention = Attention(f"blk.{source}.kv", self.heads, kv_heads, d, 1.0, window, ranged=ranged)
        attended = apply(attention, *inputs)
        return project(attended, w.projection("attn_output", self.width, attended.width))

    def mlp(self, index: int, w: Tensors, x: Rows) -> Rows:
        inner, x = self.size_in_layer(index, "feed_forward_length"), self.normed(w, "ffn_norm", x)
        gate, up = (project(x, w.projection(name, inner, self.width)) for name in ("ffn_gate", "ffn_up"))
        return project(geglu(gate, up), w.projection("ffn_down", self.width, inner))

    def normed(self, w: Tensors, name: str, x: Rows) -> Rows:
        return norm(x, w.gain(name, self.width))

    def head(self, x: Rows) -> Rows:
        return soft_cap(super().head(x), self.keys.number("final_logit_softcapping", 0.0))


class Gemma4Moe(MoeDecoder, Gemma4):
    """The experts run beside the dense feed-forward layer, and each of the two has its own norms."""

    def mlp(self, index: int, w: Tensors, x: Rows) -> Rows:
        dense = self.normed(w, "post_ffw_norm_1", super().mlp(index, w, x))
        gain = RMSNormWeight(w.floats("ffn_gate_inp.scale", self.width) * self.width**-0.5, w.eps)
        routing = self.route(w, norm(x, gain), w.unscaled("ffn_gate_inp", self.experts, self.width))
        mixed = self.mix_experts(w, self.normed(w, "pre_ffw_norm_2", x), routing, geglu)
        return dense + self.normed(w, "post_ffw_norm_2", mixed)
