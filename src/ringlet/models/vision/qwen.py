"""The encoders of Qwen2.5-VL, Qwen3-VL and Qwen3.5. They read a picture at its own size, with a 2D RoPE."""

from functools import cached_property

import numpy as np

from ringlet.graph.ops.attention import Rope
from ringlet.graph.ops.gelu import Gelu
from ringlet.graph.trace import Rows, apply, concat, norm, swiglu
from ringlet.media.processors import Processor, QwenProcessor
from ringlet.media.tiles import Grid
from ringlet.models.layers.linear import project
from ringlet.models.layers.tensors import Tensors
from ringlet.models.vision.encoder import COLUMN, ROW, VisionEncoder

MIN_TOKENS, MAX_TOKENS = 8, 4096  # llama.cpp's limits, for a file that has none


class QwenVision(VisionEncoder):
    default_merge, mrope = 2, True

    @cached_property
    def processor(self) -> Processor:
        area, config = self.side**2, self.config
        least = config.image_min_tokens or self.keys.integer("image_min_pixels", MIN_TOKENS * area) / area
        own = min(self.keys.integer("image_max_pixels", MAX_TOKENS * area) // area, MAX_TOKENS)
        most = config.image_max_tokens or max(own, config.image_min_tokens or 1)
        return QwenProcessor(self.side, most, min(least, most))

    @cached_property
    def rope(self) -> Rope:
        return self.axial_rope(10000.0, ROW, COLUMN)

    def merger(self, x: Rows, first: str, second: str) -> Rows:
        inner = apply(Gelu(), project(x, self.tensors.projection(first, x.width, x.width)))
        return project(inner, self.tensors.projection(second, self.text_width, x.width))


class Qwen25Vision(QwenVision):
    """Most blocks attend within windows, so the tokens of a window are made neighbours."""

    architectures = ("qwen2vl",)

    def block(self, index: int, w: Tensors, x: Rows) -> Rows:
        windowed = (index + 1) % self.size("n_wa_pattern") > 0
        x += self.self_attention(w, norm(x, w.gain("ln1", self.width)), self.rope, ranged=windowed)
        return x + self.gated_mlp(w, norm(x, w.gain("ln2", self.width)), swiglu)

    def final_norm(self, x: Rows) -> Rows:
        return norm(x, self.tensors.gain("v.post_ln", self.width))

    def projector(self, *merged: Rows) -> Rows:
        return self.merger(merged[0], "mm.0", "mm.2")

    def token_order(self, grid: Grid) -> np.ndarray:
        return self._windows(grid).argsort(kind="stable")

    def key_ranges(self, grid: Grid) -> np.ndarray:
        sizes = np.unique_counts(self._windows(grid)).counts * self.merge**2
        return np.stack([sizes.cumsum() - sizes, sizes.cumsum()], 1).repeat(sizes, 0)

    def _windows(self, grid: Grid) -> np.ndarray:
        """Give each token a number for its window."""
        rows, columns = np.indices(grid) // max(self.size("window_size", 112) // self.side, 1)
        return np.ravel(rows * grid.columns + columns)


class Qwen3Vision(QwenVision):
    """With DeepStack, the outputs of some blocks have mergers too, and join the language model's layers."""

    architectures = "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"

    @cached_property
    def deepstack(self) -> list[int]:
        return [index for index in range(self.depth) if f"v.deepstack.{index}.norm" in self.tensors]

    def transformer(self, pixels: Rows, positions: Rows) -> tuple[Rows, ...]:
        states = [self.embed(pixels) + positions]
        for index in range(self.depth):
            states.append(self.block(index, self.of_block(index), states[-1]))
        return self.final_norm(states[-1]), *(states[index + 1] for index in self.deepstack)

    def projector(self, *merged: Rows) -> Rows:
        planes = [self.merger(merged[0], "mm.0", "mm.2")]
        for name, x in zip((f"v.deepstack.{index}" for index in self.deepstack), merged[1:], strict=True):
            planes.append(
                self.merger(self.layer_norm(self.tensors, f"{name}.norm", x), f"{name}.fc1", f"{name}.fc2")
            )
        return concat(*planes) if self.deepstack else planes[0]

    def positions(self, grid: Grid) -> np.ndarray:
        """Resample the table bilinearly, with the corners aligned."""
        table = self.position_table
        down, across = (_interpolation(tokens * self.merge, len(table)) for tokens in grid)
        return np.asarray(across @ np.tensordot(down, table, 1))


def _interpolation(count: int, known: int) -> np.ndarray:
    """Return the `[count, known]` weights of a linear interpolation."""
    distances = np.linspace(0, known - 1, count)[:, None] - np.arange(known)
    return np.asarray(np.maximum(1 - np.abs(distances), 0), np.float32)
