"""Granite 4.0-H: Granite, with Mamba-2 in place of most attention."""

from ringlet.graph.trace import Rows
from ringlet.models.granite import Granite, GraniteMoe
from ringlet.models.layers.decoder import Decoder
from ringlet.models.layers.mamba2 import mamba2
from ringlet.models.layers.tensors import Tensors
from ringlet.weights import WeightFile


class GraniteHybrid(Granite):
    def attention(self, index: int, w: Tensors, x: Rows) -> Rows:
        return mamba2(self, w, x) if "ssm_in" in w else super().attention(index, w, x)


class GraniteHybridMoe(GraniteMoe, GraniteHybrid):
    pass


def granite_hybrid(file: WeightFile, context: int | None = None) -> Decoder:
    has_experts = file.metadata.integer("granitehybrid.expert_count", 0)
    return (GraniteHybridMoe if has_experts else GraniteHybrid)(file, context)
