"""DeepSeek V2, V3 and R1, GLM-4.7-Flash and Kimi K2: multi-head latent attention (MLA), and experts."""

import math
from dataclasses import replace

import numpy as np

from ringlet.errors import ModelError
from ringlet.graph.ops.attention import LatentAttention
from ringlet.graph.ops.matmul import BatchedMatmul
from ringlet.graph.trace import Rows, apply, norm, split
from ringlet.models.layers.linear import project
from ringlet.models.layers.moe import SIGMOID, DeepSeekMoeDecoder
from ringlet.models.layers.rope import yarn_magnitude
from ringlet.models.layers.tensors import Tensors
from ringlet.models.llama import Llama
from ringlet.quant import TYPES, Packed
from ringlet.weights import Matrix, WeightFile


class DeepSeek2(DeepSeekMoeDecoder, Llama):
    has_mtp_layer = True

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        suffix = "_mla" if "attention.key_length_mla" in self.keys else ""  # Early files have no such keys.
        key_dim, self.value_dim = (self.size(f"attention.{x}_length{suffix}") for x in ("key", "value"))
        self.rank, self.plain_dim = self.size("attention.kv_lora_rank"), key_dim - self.rope_dims()
        self.require(self.plain_dim > 0, f"RoPE over {self.rope_dims()} dimensions of {key_dim}")
        self.rope, self.scale = replace(self.rope, dim=self.rope_dims()), key_dim**-0.5
        multiplier = self.keys.number("rope.scaling.yarn_log_multiplier", 0.0)
        if multiplier and self.keys.text("rope.scaling.type", "") == "yarn":
            # YaRN's magnitude then applies to the whole score, and not to the rotated part alone.
            factor = max(self.keys.number("rope.scaling.factor"), 1)
            self.rope = replace(self.rope, magnitude=self.rope.magnitude / yarn_magnitude(factor))
            self.scale *= (1 + multiplier * math.log(factor)) ** 2
        if (self.depth, self.vocabulary) in ((47, 154_880), (48, 154_880)):
            self.default_gating = SIGMOID  # The first files of GLM-4.7-Flash lack the key.
        if self.keys.number("attention.temperature_scale", 0.0):
            self.limit_context(context, self.size("attention.temperature_length"))

    def limit_context(self, asked: int | None, limit: int) -> None:
        """Mistral Large 3's queries grow from this position on, which `LatentAttention` cannot compute."""
        if asked and asked > limit:
            raise ModelError(
                f"{self.file.path} has attention.temperature_scale, with which Ringlet runs at most "
                f"{limit} tokens of this architecture; give -c {limit} or less."
            )
        self.trained_context = min(self.trained_context, limit)

    def attention(self, index: int, w: Tensors, x: Rows) -> Rows:
        (q_plain, q_rope), (k_up, v_up) = self.queries(w, x), self.up_projections(w)
        compressed = project(x, w.projection("attn_kv_a_mqa", self.rank + self.rope.dim, self.width))
        latent, k_rope = split(compressed, self.rank, self.rope.dim)
        gain = w.gain("attn_kv_a_norm", self.rank)
        attention = LatentAttention(f"{w.prefix}kv", self.heads, self.rope, gain, self.scale)
        attended = apply(attention, q_rope, apply(BatchedMatmul(k_up, self.heads), q_plain), k_rope, latent)
        values = apply(BatchedMatmul(v_up, self.heads), attended)
        return project(values, w.projection("attn_output", self.width, values.width))

    def queries(self, w: Tensors, x: Rows) -> list[Rows]:
        """Return the parts of all heads that RoPE leaves alone, then the parts that it turns."""
        name = "attn_q_b" if "attn_q_b" in w else "attn_q"
        if name == "attn_q_b":
            rank = self.size("attention.q_lora_rank")
            x = norm(project(x, w.projection("attn_q_a", rank, self.width)), w.gain("attn_q_a_norm", rank))
        plain, dim = self.plain_dim, self.plain_dim + self.rope.dim
        both, heads = w.projection(name, self.heads * dim, x.width), range(0, self.heads * dim, dim)
        parts = [range(row, row + plain) for row in heads], [range(row + plain, row + dim) for row in heads]
        return [project(x, both.take(runs)) for runs in parts]

    def up_projections(self, w: Tensors) -> tuple[Matrix, Matrix]:
        """Return each head's matrices: from its query to the latent, and from the latent to its value."""
        heads, rank, plain, values = self.heads, self.rank, self.plain_dim, self.value_dim
        if "attn_kv_b" not in w:
            return w.stack("attn_k_b", heads, rank, plain), w.stack("attn_v_b", heads, values, rank)
        both = w.floats("attn_kv_b.weight", heads * (plain + values), rank).reshape(heads, -1, rank)
        return _in_f16(both[:, :plain].swapaxes(1, 2)), _in_f16(both[:, plain:])


def _in_f16(weights: np.ndarray) -> Matrix:
    rows = np.ascontiguousarray(weights, np.float16).reshape(-1, weights.shape[-1])
    return Matrix((Packed(TYPES["F16"], rows.view(np.uint8)),))
