"""Phi-3 and Phi-4: Llama's layers, with gate and up in one matrix. As in llama.cpp, no layer has a window."""

from ringlet.models.layers.linear import Projection
from ringlet.models.layers.tensors import Tensors
from ringlet.models.llama import Llama


class Phi3(Llama):
    adjacent_pairs = False

    def gate_and_up(self, w: Tensors) -> list[Projection]:
        both = w.projection("ffn_up", 2 * self.ffn_width, self.width)
        return [both.take([range(start, start + self.ffn_width)]) for start in (0, self.ffn_width)]
