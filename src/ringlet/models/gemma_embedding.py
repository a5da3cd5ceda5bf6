"""EmbeddingGemma: Gemma 3's layers, with attention in both directions."""

from ringlet.graph.trace import Rows
from ringlet.models.gemma3 import Gemma3
from ringlet.models.layers.encoder import Encoder
from ringlet.progress import note


class GemmaEmbedding(Gemma3, Encoder):
    def pooled_head(self, x: Rows) -> Rows:
        if "dense_2" not in self.tensors:
            note(
                "The file has no dense layers, so its vectors are not EmbeddingGemma's; name the checkpoint."
            )
        return super().pooled_head(x)
