"""LayerNorm."""

from torch import Tensor
from torch.nn.functional import layer_norm

from ringlet.backends.common.context import Context, as_tensor
from ringlet.backends.reference.lowering import computes
from ringlet.graph.ops.layer_norm import LayerNorm


@computes(LayerNorm)
def _(op: LayerNorm, context: Context, *inputs: Tensor) -> list[Tensor]:
    x = sum(inputs[1:], inputs[0])
    return [layer_norm(x, x.shape[1:], as_tensor(op.weight).to(x), as_tensor(op.bias).to(x), op.eps)]
