"""Qwen3.5 and Bonsai 2: Gated DeltaNet layers, with gated attention in every fourth."""

from collections.abc import Callable

from ringlet.graph.projection import look_up, project, project_pair
from ringlet.graph.trace import Rows, attend, gated_delta, norm, sigmoid_gate, swiglu
from ringlet.models.decoder import Decoder
from ringlet.models.tensors import Tensors
from ringlet.ops.delta import GatedDelta
from ringlet.ops.flash_attention import Attention
from ringlet.weights import WeightFile


class Qwen35(Decoder):
    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.rope = self.read_rope(adjacent=False)  # for text, M-RoPE's three positions are equal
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

    def draft_block(self) -> Callable[[Rows], tuple[Rows, Rows]] | None:
        name = f"blk.{self.depth}.nextn.eh_proj.weight"
        whole = name in self.file.shapes and self.width % self.file.packed(name).type.block == 0
        return self.predict_next if whole and not self.file.rotation(name) else None

    def predict_next(self, state: Rows) -> tuple[Rows, Rows]:
        w, width, words = self.tensors.of_layer(self.depth), self.width, self.vocabulary
        table = w.table("nextn.embed_tokens", words, width) if "nextn.embed_tokens" in w else self.table
        token = norm(look_up(state.tape, table), w.gain("nextn.enorm", width))
        state = norm(state, w.gain("nextn.hnorm", width))
        x = self.block(
            self.attention, w, project_pair(token, state, w.projection("nextn.eh_proj", width, 2 * width))
        )
        x = (
            norm(x, w.gain("nextn.shared_head_norm", width))
            if "nextn.shared_head_norm" in w
            else self.final_norm(x)
        )
        own_head = "nextn.shared_head_head" in w
        return x, project(
            x, w.projection("nextn.shared_head_head", words, width) if own_head else self.output
        )

    def attention(self, w: Tensors, x: Rows) -> Rows:
        d = self.head_dim
        wide, narrow = self.heads * d, self.kv_heads * d
        both, *others = w.projections(
            "attn_qkv", {"attn_q": 2 * wide, "attn_k": narrow, "attn_v": narrow}, self.width
        )
        heads = [range(row, row + d) for row in range(0, 2 * wide, d)]  # queries and gates alternate
        q, gate, k, v = (
            project(x, each) for each in (both.take(heads[::2]), both.take(heads[1::2]), *others)
        )
        op = Attention(
            self.heads, self.kv_heads, d, self.rope, w.gain("attn_q_norm", d), w.gain("attn_k_norm", d)
        )
        return project(sigmoid_gate(gate, attend(op, q, k, v)), w.projection("attn_output", self.width, wide))

    def delta_net(self, w: Tensors, x: Rows) -> Rows:
        heads, d = self.value_heads, self.delta_dim
        channels = (2 * self.key_heads + heads) * d
        projections = (
            *w.projections("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": heads * d}, self.width),
            *w.projections("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}, self.width),
        )
        mixed, z, beta, alpha = (project(x, each) for each in projections)
        op = GatedDelta(
            self.key_heads,
            heads,
            d,
            taps=w.floats("ssm_conv1d.weight", channels, self.taps).T.contiguous(),
            rate=w.floats("ssm_a", heads),
            bias=w.floats("ssm_dt" if w.has("ssm_dt") else "ssm_dt.bias", heads),  # Ollama drops the suffix
            eps=w.eps,
        )
        read = norm(gated_delta(op, mixed, alpha, beta), w.gain("ssm_norm", d))
        return project(swiglu(z, read), w.projection("ssm_out", self.width, heads * d))
