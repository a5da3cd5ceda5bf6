from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import silu

FORMULAS: dict[str, Callable[..., Tensor]] = {
    "copy": lambda x: x,
    "add": lambda a, b: a + b,
    "swiglu": lambda gate, up: silu(gate) * up,
    "sigmoid_gate": lambda gate, x: gate.sigmoid() * x,
}
