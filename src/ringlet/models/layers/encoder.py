"""What encoders share: attention in both directions, LayerNorm, and pooling in place of sampling."""

import numpy as np

from ringlet.graph.ops.layer_norm import LayerNorm
from ringlet.graph.trace import Rows, apply
from ringlet.models.layers.decoder import Decoder
from ringlet.models.layers.linear import project
from ringlet.models.layers.pooling import Pooling, Task
from ringlet.models.layers.tensors import Tensors
from ringlet.progress import note


class Encoder(Decoder):
    causal = False
    classifier_pooling = Pooling.FIRST

    def read_task(self) -> tuple[Task, Pooling]:
        pooling = self.read_pooling("pooling_type", Pooling.NONE)
        if pooling == Pooling.RANK or "cls.output" in self.tensors or "cls" in self.tensors:
            pooling = self.read_pooling("classifier.pooling_type", self.classifier_pooling)
            self.require(pooling not in (Pooling.NONE, Pooling.RANK), "no pooling before its classifier")
            return Task.RERANK, pooling
        if not pooling:
            note("The file names no pooling, so the mean of the tokens is taken; --pooling chooses another.")
        return Task.EMBED, pooling or Pooling.MEAN

    def read_window(self) -> int | None:
        """Return the first distance that a query cannot see. The file gives both sides together."""
        window = super().read_window()
        return window and window // 2 + 1

    def score(self, x: Rows, name: str = "cls.output") -> Rows:
        self.require(name in self.tensors, "no classifier to rerank with")
        self.require(self.rows_of(name) == 1, f"a classifier of {self.rows_of(name)} labels")
        return project(x, self.tensors.row(name, self.width))

    def layer_norm(self, w: Tensors, name: str, *terms: Rows) -> Rows:
        """Normalize one value, or the sum of two."""
        weight, bias = w.floats(f"{name}.weight", self.width), np.zeros(self.width, np.float32)
        if w.has(f"{name}.bias"):
            bias = w.floats(f"{name}.bias", self.width)
        return apply(LayerNorm(weight, bias, w.eps), *terms)
