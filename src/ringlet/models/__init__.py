"""One file for each architecture, written in the words of `graph.trace`. Private."""

from collections.abc import Callable

from ringlet.errors import ModelError
from ringlet.models.decoder import Decoder
from ringlet.models.llama import Llama
from ringlet.models.qwen35 import Qwen35
from ringlet.weights import WeightFile

__all__ = ["Decoder", "open_model"]

ARCHITECTURES: dict[str, Callable[[WeightFile], Decoder]] = {"llama": Llama, "qwen35": Qwen35}


def open_model(file: WeightFile) -> Decoder:
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"{file.path} has the architecture {file.architecture!r}, which Ringlet cannot run; "
            f"choose a {' or '.join(ARCHITECTURES)} model."
        )
    return ARCHITECTURES[file.architecture](file)
