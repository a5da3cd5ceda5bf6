from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import gelu, silu


def clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """gpt-oss's."""
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "copy": lambda x: x,
    "add": lambda a, b: a + b,
    "swiglu": lambda gate, up: silu(gate) * up,
    "sigmoid_gate": lambda gate, x: gate.sigmoid() * x,
    "geglu": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "multiply": lambda a, b: a * b,
    "soft_cap": lambda cap, x: cap * (x / cap).tanh(),
    "clamped_swiglu": clamped_swiglu,
}
