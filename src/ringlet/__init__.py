"""Ringlet runs quantized language models (GGUF files) on fused GPU kernels.

    with ringlet.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        print(model.chat([{"role": "user", "content": "Why is the sky blue?"}]).text)

The names in `__all__` are the public API. Every module inside the package is private.
"""

from typing import TYPE_CHECKING

from ringlet.errors import DeviceError, InputError, ModelError, RingletError

__all__ = [
    "DeviceError",
    "InputError",
    "Model",
    "ModelError",
    "Reply",
    "RingletError",
    "__version__",
    "load",
]

if TYPE_CHECKING:
    from ringlet.llm import Model, Reply, load

    __version__: str
else:

    def __getattr__(name: str) -> object:
        """PyTorch takes seconds to import, so it waits until a model is wanted."""
        if name == "__version__":
            from importlib.metadata import version

            return version("ringlet")
        if name in __all__:
            from ringlet import llm

            return getattr(llm, name)
        raise AttributeError(f"module 'ringlet' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
