"""Qwen3.5 and Bonsai 2: Gated DeltaNet layers, with gated attention in every fourth."""

from collections.abc import Callable

from ringlet.graph.ops.ssm import CausalConv1d, DeltaRule
from ringlet.graph.trace import Rows, apply, norm, sigmoid_gate, swiglu
from ringlet.models.layers.decoder import Decoder
from ringlet.models.layers.linear import look_up, project, project_pair
from ringlet.models.layers.tensors import Tensors
from ringlet.weights import WeightFile


class Qwen35(Decoder):
    qk_norm = True

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.rope = self.read_rope(adjacent=False)  # For text, M-RoPE's three positions are equal.
        self.key_heads, self.value_heads = self.size("ssm.group_count"), self.size("ssm.time_step_rank")
        self.delta_dim, self.taps = self.size("ssm.state_size"), self.size("ssm.conv_kernel")
        self.require(self.value_heads % self.key_heads == 0, "value heads that its key heads do not divide")
        self.interval = self.size("full_attention_interval", 4)
        self.recurrent = self.keys.array("attention.recurrent_layers", ())

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        recurrent = self.recurrent[index] if index < len(self.recurrent) else (index + 1) % self.interval
        return self.block(self.delta_net if recurrent else self.attention, w, x)

    def block(self, mixer: Callable[[Tensors, Rows], Rows], w: Tensors, x: Rows) -> Rows:
        x += mixer(w, norm(x, w.gain("attn_norm", self.width)))
        return x + self.feed_forward(w, norm(x, w.gain("post_attention_norm", self.width)))

    def mtp_block(self) -> Callable[[Rows], tuple[Rows, Rows]] | None:
        name = f"blk.{self.depth}.nextn.eh_proj.weight"
        whole = name in self.file.shapes and self.width % self.file.packed(name).type.block == 0
        return self.predict_next if whole and not self.file.rotation(name) else None

    def predict_next(self, state: Rows) -> tuple[Rows, Rows]:
        w, width, words = self.tensors.of_layer(self.depth), self.width, self.vocabulary
        table = w.table("nextn.embed_tokens", words, width) if "nextn.embed_tokens" in w else self.table
        token = norm(look_up(state.tracer, table), w.gain("nextn.enorm", width))
        state = norm(state, w.gain("nextn.hnorm", width))
        x = project_pair(token, state, w.projection("nextn.eh_proj", width, 2 * width))
        x = self.block(self.attention, w, x)
        own_norm, own_head = "nextn.shared_head_norm", "nextn.shared_head_head"
        x = norm(x, w.gain(own_norm, width)) if own_norm in w else self.final_norm(x)
        return x, project(x, w.projection(own_head, words, width) if own_head in w else self.output)

    def attention(self, w: Tensors, x: Rows) -> Rows:
        d = self.head_dim
        wide, narrow = self.heads * d, self.kv_heads * d
        heights = {"attn_q": 2 * wide, "attn_k": narrow, "attn_v": narrow}
        both, *others = w.projections("attn_qkv", heights, self.width)
        heads = [range(row, row + d) for row in range(0, 2 * wide, d)]  # Queries and gates alternate.
        projections = both.take(heads[::2]), both.take(heads[1::2]), *others
        q, gate, k, v = (project(x, each) for each in projections)
        gated = sigmoid_gate(gate, self.attend(w, q, k, v, self.rope))
        return project(gated, w.projection("attn_output", self.width, wide))

    def delta_net(self, w: Tensors, x: Rows) -> Rows:
        heads, d = self.value_heads, self.delta_dim
        channels = (2 * self.key_heads + heads) * d
        wide = w.projections("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": heads * d}, self.width)
        gates = w.projections("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}, self.width)
        mixed, z, beta, alpha = (project(x, each) for each in (*wide, *gates))
        conv = CausalConv1d(f"{w.prefix}conv", w.floats("ssm_conv1d.weight", channels, self.taps).T.copy())
        bias = w.floats("ssm_dt" if w.has("ssm_dt") else "ssm_dt.bias", heads)  # Ollama drops the suffix.
        rule = DeltaRule(f"{w.prefix}delta", self.key_heads, heads, d, w.floats("ssm_a", heads), bias, w.eps)
        read = norm(apply(rule, apply(conv, mixed), alpha, beta), w.gain("ssm_norm", d))
        return project(swiglu(z, read), w.projection("ssm_out", self.width, heads * d))
