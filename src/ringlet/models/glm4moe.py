"""GLM-4.5 to 4.7: attention with RoPE over half of each head, and DeepSeek's experts."""

from ringlet.models.layers.moe import SIGMOID, DeepSeekMoeDecoder
from ringlet.models.llama import Llama
from ringlet.weights import WeightFile


class Glm4Moe(DeepSeekMoeDecoder, Llama):
    adjacent_pairs = False
    default_gating = SIGMOID
    ffn_norm = "post_attention_norm"
    has_mtp_layer = True

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.qk_norm = "blk.0.attn_q_norm" in self.tensors  # GLM-4.5-Air has none.
