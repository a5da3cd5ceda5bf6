"""One file for each architecture, written in the words of `graph.trace`. Private."""

from ringlet.errors import ModelError
from ringlet.models.decoder import Decoder
from ringlet.models.gemma3 import Gemma3
from ringlet.models.llama import Llama
from ringlet.models.phi3 import Phi3
from ringlet.models.qwen import Qwen2, Qwen3
from ringlet.models.qwen35 import Qwen35
from ringlet.weights import WeightFile

__all__ = ["Decoder", "open_model"]

ARCHITECTURES: dict[str, type[Decoder]] = {
    "gemma3": Gemma3,
    "llama": Llama,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen35": Qwen35,
}


def open_model(file: WeightFile, context: int | None = None) -> Decoder:
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"{file.path} has the architecture {file.architecture!r}, which Ringlet cannot run; "
            f"choose one of {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[file.architecture](file, context)
