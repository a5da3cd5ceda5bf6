"""The exact GELU activation."""

from torch import Tensor
from torch.nn.functional import gelu

from ringlet.backends.common.context import Context
from ringlet.backends.reference.lowering import computes
from ringlet.graph.ops.gelu import Gelu


@computes(Gelu)
def _(op: Gelu, context: Context, x: Tensor) -> list[Tensor]:
    return [gelu(x)]
