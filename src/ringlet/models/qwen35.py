"""Qwen3.5 and Bonsai 2: Gated DeltaNet layers, with gated attention in every fourth."""

from collections.abc import Callable

from ringlet.graph.ops.ssm import CausalConv1d, DeltaRule
from ringlet.graph.trace import Rows, apply, norm, sigmoid_gate, swiglu
from ringlet.models.layers.decoder import Decoder
from ringlet.models.layers.linear import Projection, project
from ringlet.models.layers.tensors import Tensors
from ringlet.weights import WeightFile


class Qwen35(Decoder):
    qk_norm = has_mtp_layer = True
    grouped_heads = False  # whether the value heads of a key head are neighbours
    delta_gate: Callable[[Rows, Rows], Rows] = staticmethod(swiglu)

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.rope = self.with_mrope(self.read_rope(adjacent=False), interleaved=True)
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

    def mtp_layer(self, w: Tensors, x: Rows) -> Rows:
        return self.block(self.attention, w, x)

    def attention(self, w: Tensors, x: Rows, listed: Rows | None = None) -> Rows:
        d = self.head_dim
        wide, narrow = self.heads * d, self.kv_heads * d
        heights = {"attn_q": 2 * wide, "attn_k": narrow, "attn_v": narrow}
        both, *others = w.projections("attn_qkv", heights, self.width)
        heads = [range(row, row + d) for row in range(0, 2 * wide, d)]  # Queries and gates alternate.
        projections = both.take(heads[::2]), both.take(heads[1::2]), *others
        q, gate, k, v = (project(x, each) for each in projections)
        gated = sigmoid_gate(gate, self.attend(w, q, k, v, self.rope, listed))
        return project(gated, w.projection("attn_output", self.width, wide))

    def delta_net(self, w: Tensors, x: Rows) -> Rows:
        heads, d = self.value_heads, self.delta_dim
        mixed, z, beta, alpha = (
            project(x, each) for each in (*self.qkv_and_gate(w), *self.beta_and_alpha(w))
        )
        channels, rates = mixed.width, w.floats("ssm_a", heads)
        conv = CausalConv1d(f"{w.prefix}conv", w.floats("ssm_conv1d.weight", channels, self.taps).T.copy())
        bias = w.floats("ssm_dt" if w.has("ssm_dt") else "ssm_dt.bias", heads)  # Ollama drops the suffix.
        sizes = self.key_heads, heads, d
        rule = DeltaRule(f"{w.prefix}delta", *sizes, rates, bias, w.eps, grouped=self.grouped_heads)
        read = norm(apply(rule, apply(conv, mixed), alpha, beta), w.gain("ssm_norm", d))
        return project(self.delta_gate(z, read), w.projection("ssm_out", self.width, heads * d))

    def qkv_and_gate(self, w: Tensors) -> list[Projection]:
        keys, values = self.key_heads * self.delta_dim, self.value_heads * self.delta_dim
        return w.projections(
            "attn_qkv_gate", {"attn_qkv": 2 * keys + values, "attn_gate": values}, self.width
        )

    def beta_and_alpha(self, w: Tensors) -> list[Projection]:
        heights = dict.fromkeys(("ssm_beta", "ssm_alpha"), self.value_heads)
        return w.projections("ssm_beta_alpha", heights, self.width)
