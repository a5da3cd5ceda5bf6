from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import gelu, silu

FORMULAS: dict[str, Callable[..., Tensor]] = {
    "copy": lambda x: x,
    "add": lambda a, b: a + b,
    "swiglu": lambda gate, up: silu(gate) * up,
    "sigmoid_gate": lambda gate, x: gate.sigmoid() * x,
    "geglu": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "multiply": lambda a, b: a * b,
    "soft_cap": lambda cap, x: cap * (x / cap).tanh(),
}
