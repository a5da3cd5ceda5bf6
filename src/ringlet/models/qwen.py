"""Qwen2, Qwen2.5, Qwen3 and the first Bonsai models: Llama's layers, with RoPE between halves of a head."""

from ringlet.models.llama import Llama
from ringlet.models.tensors import Tensors
from ringlet.ops.flash_attention import Attention


class Qwen2(Llama):
    """Its biases come with their projections."""

    adjacent_pairs = False


class Qwen3(Qwen2):
    def attention(self, w: Tensors) -> Attention:
        d = self.head_dim
        return Attention(
            self.heads, self.kv_heads, d, self.rope, w.gain("attn_q_norm", d), w.gain("attn_k_norm", d)
        )
