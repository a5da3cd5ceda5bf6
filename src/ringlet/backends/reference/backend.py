"""The reference back end."""

from ringlet.backends.common.backend import TorchBackend
from ringlet.backends.common.device import HOST
from ringlet.backends.reference.lowering import lowers
from ringlet.quant import WeightType


class ReferenceBackend(TorchBackend):
    lowerings = lowers
    default_cache_type = "f32"

    def verify_costs(self, kind: WeightType, max_rows: int, block: int = 1) -> list[float]:
        """Return a flat cost, measured on a GPU: unpacking weights dominates a step of any size."""
        return [2.45] * (max_rows + 1)


REFERENCE = ReferenceBackend(HOST)
