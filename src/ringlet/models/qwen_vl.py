"""The language models of Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3 with M-RoPE."""

from ringlet.graph.trace import Rows
from ringlet.models.layers.moe import MoeDecoder
from ringlet.models.layers.tensors import Tensors
from ringlet.models.qwen import Qwen2, Qwen3
from ringlet.weights import WeightFile


class Qwen2VL(Qwen2):
    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.rope = self.with_mrope(self.rope, interleaved=False)


class Qwen3VL(Qwen3):
    """With DeepStack, each of the first layers is followed by a further embedding of the pictures."""

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.rope = self.with_mrope(self.rope, interleaved=True)
        self.picture_planes = 1 + self.keys.integer("n_deepstack_layers", 0)

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        return self.with_pictures(super().layer(index, w, x), plane=index + 1)


class Qwen3VLMoe(MoeDecoder, Qwen3VL):
    pass
