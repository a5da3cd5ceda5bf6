"""SigLIP, which reads a square of one size: the encoder of Gemma 3, SmolVLM and Idefics3."""

import math
from functools import cached_property

import numpy as np

from ringlet.graph.trace import Rows, linear, norm
from ringlet.media.processors import Gemma3Processor, Idefics3Processor, Processor
from ringlet.media.tiles import Grid
from ringlet.models.layers.linear import project
from ringlet.models.vision.encoder import VisionEncoder, float_matrix


class Siglip(VisionEncoder):
    @cached_property
    def tokens(self) -> int:
        patches = len(self.position_table)
        fits = patches * self.patch == self.size("image_size") and patches % self.merge == 0
        self.require(fits, "an image_size that its patches do not fill")
        return (patches // self.merge) ** 2

    def positions(self, grid: Grid) -> np.ndarray:
        return self.position_table


class Idefics3Vision(Siglip):
    architectures, default_merge = ("llama",), 2
    ignored_limits = ("image_min_tokens",)

    @cached_property
    def processor(self) -> Processor:
        square = self.size("image_size")
        edge = self.size("preproc_image_size", square)
        if limit := self.config.image_max_tokens:  # A square picture has n × n tiles, and an overview.
            edge = min(edge, square * max(math.isqrt(max(limit // self.tokens - 1, 0)), 1))
        return Idefics3Processor(self.side, self.tokens, edge)

    def projector(self, *merged: Rows) -> Rows:
        return project(merged[0], self.tensors.projection("mm.model.fc", self.text_width, merged[0].width))


class Gemma3Vision(Siglip):
    architectures, default_merge = ("gemma3",), 4
    ignored_limits = "image_min_tokens", "image_max_tokens"
    bidirectional = True

    @cached_property
    def processor(self) -> Processor:
        return Gemma3Processor(self.side, self.tokens)

    def projector(self, *merged: Rows) -> Rows:
        x = norm(self.average(merged[0]), self.tensors.gain("mm.soft_emb_norm", self.width))
        transposed = self.tensors.floats("mm.input_projection.weight", self.width, self.text_width)
        return linear(x, float_matrix(transposed.T))
