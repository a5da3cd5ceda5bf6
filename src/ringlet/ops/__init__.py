"""Ringlet's kernels as functions of ordinary tensors. `docs/kernels.md` is their manual.

The names in `__all__` are public. Each comes from its own file in `public/`, a path that is not promised.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["add_rms_norm", "attention", "fwht", "gated_delta_rule", "matmul", "solve_tri", "swiglu_fwht"]

if TYPE_CHECKING:
    from ringlet.ops.public.add_rms_norm import add_rms_norm
    from ringlet.ops.public.attention import attention
    from ringlet.ops.public.fwht import fwht
    from ringlet.ops.public.gated_delta_rule import gated_delta_rule
    from ringlet.ops.public.matmul import matmul
    from ringlet.ops.public.solve_tri import solve_tri
    from ringlet.ops.public.swiglu_fwht import swiglu_fwht
else:

    def __getattr__(name: str) -> object:
        """Import and register a function on first use, so that the engine never pays for `torch.library`."""
        if name not in __all__:
            raise AttributeError(f"module 'ringlet.ops' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"ringlet.ops.public.{name}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
