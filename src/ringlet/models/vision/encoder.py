"""What vision encoders share: a transformer over a tile's patches, then a projector over its tokens.

A token is `merge × merge` patches. Those are neighbouring rows, so that merging them moves no memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, reduce
from operator import add
from typing import Any, ClassVar

import numpy as np

from ringlet.config import EngineConfig
from ringlet.errors import ModelError
from ringlet.graph.ops.attention import Attention, Rope
from ringlet.graph.ops.elementwise import BinaryOp, Elementwise, FixedRow
from ringlet.graph.ops.layer_norm import LayerNorm
from ringlet.graph.trace import Rows, add_bias, apply, bias_gelu, linear, scale, split
from ringlet.media.processors import Processor
from ringlet.media.tiles import Grid
from ringlet.models.layers.linear import Projection, project
from ringlet.models.layers.rope import inverse_frequencies
from ringlet.models.layers.tensors import Tensors
from ringlet.quant import TYPES, Packed
from ringlet.weights import Matrix, WeightFile

MAX_SIZE = 1 << 16  # Some tables are made before any tensor's shape can expose a damaged size.
ROW, COLUMN = 1, 2  # a patch's place among M-RoPE's coordinates
AUDIO = "a.", "mm.a."  # the tensors of an audio encoder in the same file


class VisionEncoder(ABC):
    architectures: ClassVar[tuple[str, ...]]  # those of the language models that it can serve
    default_merge: ClassVar[int]
    ignored_limits: ClassVar[tuple[str, ...]] = ()  # the options on a picture's tokens that it cannot follow
    mrope = False  # whether the language model gives a picture's tokens their rows and columns
    bidirectional = False  # whether the language model lets a tile's tokens see each other

    def __init__(self, file: WeightFile, model: WeightFile, config: EngineConfig) -> None:
        self.file, self.keys, self.config = file, file.metadata.under("clip.vision."), config
        self.text_keys = model.metadata.under(f"{model.architecture}.")
        self.tensors = Tensors(file, self.keys.number("attention.layer_norm_epsilon"))
        self.width, self.patch = self.size("embedding_length"), self.size("patch_size")
        self.merge = self.size("spatial_merge_size", self.size("projector.scale_factor", self.default_merge))
        self.side, self.text_width = self.patch * self.merge, self.size("projection_dim")
        suits = model.architecture in self.architectures
        if not suits or self.text_width != self.text_keys.integer("embedding_length"):
            raise ModelError(
                f"{file.path} is the projector of another model than {model.path.name}; name its own."
            )

    @property
    @abstractmethod
    def processor(self) -> Processor: ...

    @cached_property
    def depth(self) -> int:
        return self.size("block_count")

    @cached_property
    def heads(self) -> int:
        return self.size("attention.head_count")

    @cached_property
    def head_dim(self) -> int:
        """Few files have a key for this, or for the KV heads."""
        return max(self.file.packed("v.blk.0.attn_out.weight").width // self.heads, 1)

    @cached_property
    def kv_heads(self) -> int:
        keys = self.file.shapes.get("v.blk.0.attn_k.weight")
        count = max(keys[0] // self.head_dim, 1) if keys else self.heads
        self.require(self.heads % count == 0, "heads that its KV heads do not divide")
        return count

    @abstractmethod
    def projector(self, *merged: Rows) -> Rows:
        """Turn the outputs of `transformer`, with a token's patches side by side, into its embeddings."""

    def transformer(self, pixels: Rows, positions: Rows) -> tuple[Rows, ...]:
        x = self.embed(pixels) + positions
        for index in range(self.depth):
            x = self.block(index, self.of_block(index), x)
        return (self.final_norm(x),)

    def block(self, index: int, w: Tensors, x: Rows) -> Rows:
        x += self.self_attention(w, self.layer_norm(w, "ln1", x), self.rope)
        return x + self.mlp(w, self.layer_norm(w, "ln2", x))

    @cached_property
    def rope(self) -> Rope | None:
        return None

    def final_norm(self, x: Rows) -> Rows:
        return self.layer_norm(self.tensors, "v.post_ln", x)

    # The host computes the following four for each tile.

    def token_order(self, grid: Grid) -> np.ndarray:
        """Return the tile's tokens, numbered row by row, in the order in which the transformer takes them."""
        return np.arange(grid.tokens)

    def key_ranges(self, grid: Grid) -> np.ndarray | None:
        """Return the start and stop of the patches that each patch sees in a block with windows."""
        return None

    def positions(self, grid: Grid) -> np.ndarray:
        """Return the position embeddings, `[height, width, self.width]` in patches."""
        return np.zeros((grid.rows * self.merge, grid.columns * self.merge, self.width), np.float32)

    def by_patch(self, values: np.ndarray, grid: Grid) -> np.ndarray:
        """Cut `[height, width, channels]`, in pixels or in patches, into a row for each patch."""
        side = len(values) // (grid.rows * self.merge)
        cut = values.reshape(grid.rows, self.merge, side, grid.columns, self.merge, -1)
        tokens = cut.transpose(0, 3, 1, 4, 2, 5)[np.divmod(self.token_order(grid), grid.columns)]
        return np.asarray(tokens.reshape(grid.tokens * self.merge**2, -1))

    def embed(self, pixels: Rows) -> Rows:
        """Apply the convolution to a patch, whose bytes lie by row, column and channel."""
        w, shape = self.tensors, (self.width, 3, self.patch, self.patch)
        kernel = w.floats("v.patch_embd.weight", *shape)
        if w.has("v.patch_embd.weight.1"):  # A still picture fills both frames of a video's patch.
            kernel += w.floats("v.patch_embd.weight.1", *shape)
        x = linear(
            self.normalized(pixels), float_matrix(kernel.transpose(0, 2, 3, 1).reshape(self.width, -1))
        )
        return add_bias(x, w.floats("v.patch_embd.bias", self.width) if w.has("v.patch_embd.bias") else None)

    def normalized(self, pixels: Rows) -> Rows:
        mean, deviation = (np.tile(each, self.patch**2).astype(np.float32) for each in self.normalization())
        return add_bias(times(pixels, 1 / (255 * deviation)), -mean / deviation)

    def normalization(self) -> tuple[np.ndarray, np.ndarray]:
        mean, deviation = self.keys.numbers("image_mean"), self.keys.numbers("image_std")
        self.require(len(mean) == len(deviation) == 3 and all(deviation), "no mean and deviation by colour")
        return mean, deviation

    def of_block(self, index: int) -> Tensors:
        return replace(self.tensors, prefix=f"v.blk.{index}.")

    def self_attention(self, w: Tensors, x: Rows, rope: Rope | None = None, **options: Any) -> Rows:
        wide, narrow = self.heads * self.head_dim, self.kv_heads * self.head_dim
        qkv = w.projections("attn_qkv", {"attn_q": wide, "attn_k": narrow, "attn_v": narrow}, self.width)
        q, k, v = (project(x, each) for each in qkv)
        return project(self.attend(q, k, v, rope, **options), w.projection("attn_out", self.width, wide))

    def attend(self, q: Rows, k: Rows, v: Rows, rope: Rope | None, **options: Any) -> Rows:
        if rope:
            q, k = apply(rope, q), apply(rope, k)
        return apply(
            Attention("kv", self.heads, self.kv_heads, self.head_dim, causal=False, **options), q, k, v
        )

    def axial_rope(self, base: float, first: int, second: int) -> Rope:
        """Return a RoPE whose first half of pairs turns by one coordinate, and its second by another."""
        self.require(self.head_dim % 4 == 0, f"heads of {self.head_dim} dimensions")
        half = inverse_frequencies(base, self.head_dim // 2)
        axes = np.array([first, second], np.int32).repeat(len(half))
        return Rope(self.head_dim, np.tile(half, 2), adjacent=False, axes=axes)

    def mlp(self, w: Tensors, x: Rows) -> Rows:
        up, down = self.up_and_down(w)
        bias = np.zeros(up.matrix.rows, np.float32) if up.bias is None else up.bias
        return project(bias_gelu(project(x, replace(up, bias=None)), bias), down)

    def gated_mlp(self, w: Tensors, x: Rows, gating: Callable[[Rows, Rows], Rows]) -> Rows:
        up, down = self.up_and_down(w)
        gate = w.projection("ffn_gate", up.matrix.rows, self.width)
        return project(gating(project(x, gate), project(x, up)), down)

    def up_and_down(self, w: Tensors) -> tuple[Projection, Projection]:
        """Older files name the two the wrong way round, and give no width for them. So go by their shapes."""
        up, down = "ffn_up", "ffn_down"
        if self.file.packed(f"{w.prefix}{up}.weight").width != self.width:
            up, down = down, up
        inner = self.file.packed(f"{w.prefix}{up}.weight").rows
        return w.projection(up, inner, self.width), w.projection(down, self.width, inner)

    def layer_norm(self, w: Tensors, name: str, x: Rows) -> Rows:
        return apply(
            LayerNorm(w.floats(f"{name}.weight", x.width), w.floats(f"{name}.bias", x.width), w.eps), x
        )

    def average(self, merged: Rows) -> Rows:
        """Average the patches of each token."""
        return scale(reduce(add, split(merged, *[self.width] * self.merge**2)), self.merge**-2)

    @cached_property
    def position_table(self) -> np.ndarray:
        """The learned embeddings of a square of patches."""
        side = round(self.file.packed("v.position_embd.weight").rows ** 0.5)
        return self.tensors.floats("v.position_embd.weight", side**2, self.width).reshape(side, side, -1)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.keys.integer(key) if default is None else self.keys.integer(key, default)
        self.require(0 < value <= MAX_SIZE, f"{value} for {key}")
        return value

    def require(self, condition: bool, otherwise: str) -> None:
        if not condition:
            raise ModelError(
                f"{self.file.path} has {otherwise}, which Ringlet cannot run; choose another file."
            )

    def check_nothing_is_left(self) -> None:
        self.positions(self.processor.grid(1, 1))  # Only the host reads the table of positions.
        for name in self.file.shapes:
            self.require(name in self.tensors.used or name.startswith(AUDIO), f"the tensor {name!r}")


def times(x: Rows, factors: np.ndarray) -> Rows:
    return apply(Elementwise(BinaryOp.MULTIPLY, fixed=FixedRow(factors)), x)


def float_matrix(values: np.ndarray) -> Matrix:
    return Matrix((Packed(TYPES["F32"], np.ascontiguousarray(values, np.float32).view(np.uint8)),))
