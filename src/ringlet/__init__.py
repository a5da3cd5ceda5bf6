"""Ringlet runs quantized language models (GGUF files) on fused GPU kernels.

    with ringlet.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        print(model.chat([{"role": "user", "content": "Why is the sky blue?"}]).text)

The names in `__all__` are the public API. Every other module inside the package is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ringlet.errors import DeviceError, InputError, ModelError, RingletError
from ringlet.lazy import lazy_exports

__all__ = [
    "DeviceError",
    "InputError",
    "Model",
    "ModelError",
    "PackedTensor",
    "Reply",
    "RingletError",
    "Tokenizer",
    "__version__",
    "load",
    "load_tokenizer",
    "nn",
    "ops",
    "quantize",
]

if TYPE_CHECKING:
    from ringlet import nn, ops
    from ringlet.llm import Model, Reply, load
    from ringlet.ops.public.packed_tensor import PackedTensor, quantize
    from ringlet.text.public import Tokenizer, load_tokenizer

    __version__: str
else:
    _find = lazy_exports(
        __name__,
        dict.fromkeys(("Model", "Reply", "load"), "llm")
        | dict.fromkeys(("PackedTensor", "quantize"), "ops.public.packed_tensor")
        | dict.fromkeys(("Tokenizer", "load_tokenizer"), "text.public"),
    )

    def __getattr__(name: str) -> object:
        """PyTorch takes seconds to import, so it waits until it is wanted."""
        if name == "__version__":
            from importlib.metadata import version

            return version("ringlet")
        if name in ("nn", "ops"):
            return import_module(f"ringlet.{name}")
        return _find(name)

    def __dir__() -> list[str]:
        return __all__
