"""Gemma 4's two encoders."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ringlet.config import EngineConfig
from ringlet.graph.ops.attention import Rope
from ringlet.graph.ops.norm import RMSNormWeight
from ringlet.graph.trace import Rows, add_bias, clamp, geglu, norm, scale
from ringlet.media.processors import Gemma4Processor, Processor
from ringlet.media.tiles import Grid
from ringlet.models.layers.linear import project
from ringlet.models.layers.tensors import Tensors
from ringlet.models.vision.encoder import COLUMN, ROW, VisionEncoder, times
from ringlet.weights import WeightFile

TOKENS = 280  # the default budget of `transformers`


class Gemma4Encoder(VisionEncoder):
    architectures, default_merge = ("gemma4",), 3

    def __init__(self, file: WeightFile, model: WeightFile, config: EngineConfig) -> None:
        super().__init__(file, model, config)
        # llama.cpp's files lack the key. The causal models, E2B and E4B, are those with per-layer embeddings.
        is_small = self.text_keys.integer("embedding_length_per_layer_input", 0) > 0
        self.bidirectional = self.keys.flag("bidirectional", not is_small)

    @cached_property
    def processor(self) -> Processor:
        own = self.keys.integer("image_max_pixels", TOKENS * self.side**2) // self.side**2
        tokens = self.config.image_max_tokens or max(own, self.config.image_min_tokens or 1)
        return Gemma4Processor(self.side, min(tokens, self.position_table.shape[1] // self.merge))

    @cached_property
    def position_table(self) -> np.ndarray:
        """The embeddings of the columns, then of the rows."""
        count = self.file.packed("v.position_embd.weight").rows // 2
        return self.tensors.floats("v.position_embd.weight", 2, count, self.width)

    def positions(self, grid: Grid) -> np.ndarray:
        across, down = self.position_table
        return np.asarray(down[: grid.rows * self.merge, None] + across[: grid.columns * self.merge])

    def to_text(self, x: Rows) -> Rows:
        projection = self.tensors.projection("mm.input_projection", self.text_width, self.width)
        return project(self.unit_norm(x, self.width), projection)

    def unit_norm(self, x: Rows, width: int) -> Rows:
        return norm(x, RMSNormWeight(np.ones(width, np.float32), self.tensors.eps))


class Gemma4UnifiedVision(Gemma4Encoder):
    """The unified models have no blocks. A token is one large patch, between norms."""

    def __init__(self, file: WeightFile, model: WeightFile, config: EngineConfig) -> None:
        super().__init__(file, model, config)
        self.patch, self.merge = self.side, 1

    def by_patch(self, values: np.ndarray, grid: Grid) -> np.ndarray:
        """Put a patch's channels first, as the file's first norm and matrix have them."""
        patches = super().by_patch(values, grid).reshape(grid.tokens, -1, values.shape[-1])
        return patches.transpose(0, 2, 1).reshape(grid.tokens, -1)

    def transformer(self, pixels: Rows, positions: Rows) -> tuple[Rows, ...]:
        w = replace(self.tensors, eps=1e-5)
        x = self.layer_norm(w, "v.patch_norm.1", scale(pixels, 1 / 255))
        x = self.layer_norm(
            w, "v.patch_norm.2", project(x, w.projection("v.patch_embd", self.width, x.width))
        )
        return (self.layer_norm(w, "v.patch_norm.3", x + positions),)

    def projector(self, *merged: Rows) -> Rows:
        return self.to_text(merged[0])


class Gemma4Vision(Gemma4Encoder):
    """Its blocks are the language model's layers, with a 2D RoPE and bounds on each linear layer."""

    @cached_property
    def rope(self) -> Rope:
        return self.axial_rope(100.0, COLUMN, ROW)

    def normalization(self) -> tuple[np.ndarray, np.ndarray]:
        """The model itself maps a normalized pixel x to 2x - 1."""
        mean, deviation = super().normalization()
        return mean + deviation / 2, deviation / 2

    def block(self, index: int, w: Tensors, x: Rows) -> Rows:
        def normed(name: str, x: Rows) -> Rows:
            return norm(x, w.gain(name, self.width))

        x += normed("attn_post_norm", self.attention(w, normed("ln1", x)))
        return x + normed("ffn_post_norm", self.mlp(w, normed("ln2", x)))

    def mlp(self, w: Tensors, x: Rows) -> Rows:
        gate, up = (self.bounded(w, name, x) for name in ("ffn_gate", "ffn_up"))
        return self.bounded(w, "ffn_down", geglu(gate, up))

    def attention(self, w: Tensors, x: Rows) -> Rows:
        # Each half of a head is split in two for RoPE. With its middle quarters swapped, the whole head is.
        rope, quarters = self.rope, np.arange(self.head_dim).reshape(4, -1)[[0, 2, 1, 3]]

        def turned(name: str, heads: int) -> Rows:
            starts = (head * self.head_dim + own[0] for head in range(heads) for own in quarters)
            y = self.bounded(w, name, x, [range(start, start + self.head_dim // 4) for start in starts])
            gain = w.gain(f"{name}_norm", self.head_dim)
            return norm(y, replace(gain, weight=gain.weight[quarters.ravel()]))

        q, k = turned("attn_q", self.heads), turned("attn_k", self.kv_heads)
        v = self.unit_norm(self.bounded(w, "attn_v", x), self.head_dim)
        return self.bounded(w, "attn_out", self.attend(q, k, v, rope, scale=1.0))

    def bounded(self, w: Tensors, name: str, x: Rows, runs: list[range] | None = None) -> Rows:
        """Project `x`, clamping the input and the output if the file has bounds for them."""

        def clamped(side: str, x: Rows) -> Rows:
            if not w.has(f"{name}.{side}_min"):
                return x
            return clamp(x, *(float(w.floats(f"{name}.{side}_{end}", 1)[0]) for end in ("min", "max")))

        projection = w.projection(name, self.file.packed(f"{w.prefix}{name}.weight").rows, x.width)
        return clamped("output", project(clamped("input", x), projection.take(runs) if runs else projection))

    def final_norm(self, x: Rows) -> Rows:
        return x

    def projector(self, *merged: Rows) -> Rows:
        w, x = self.tensors, scale(self.average(merged[0]), self.width**0.5)
        if w.has("v.std_bias"):
            x = times(add_bias(x, -w.floats("v.std_bias", self.width)), w.floats("v.std_scale", self.width))
        return self.to_text(x)
