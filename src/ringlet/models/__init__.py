"""One file for each architecture, written with the functions of `graph.trace`. Private."""

from collections.abc import Callable

from ringlet.errors import ModelError
from ringlet.models.gemma3 import Gemma3
from ringlet.models.gpt_oss import GptOss
from ringlet.models.layers.decoder import Decoder
from ringlet.models.moe import Qwen3Moe, Qwen35Moe, llama_or_mixtral
from ringlet.models.phi3 import Phi3
from ringlet.models.qwen import Qwen2, Qwen3
from ringlet.models.qwen35 import Qwen35
from ringlet.weights import WeightFile

__all__ = ["Decoder", "open_model"]

ARCHITECTURES: dict[str, Callable[[WeightFile, int | None], Decoder]] = {
    "gemma3": Gemma3,
    "gpt-oss": GptOss,
    "llama": llama_or_mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3Moe,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35Moe,
}


def open_model(file: WeightFile, context: int | None = None) -> Decoder:
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"{file.path} has the architecture {file.architecture!r}, which Ringlet cannot run; "
            f"choose one of {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[file.architecture](file, context)
