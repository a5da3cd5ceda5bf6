"""One file for each family of vision encoders, as llama.cpp's `mmproj` files hold them."""

from ringlet.config import EngineConfig
from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.models.vision.encoder import VisionEncoder
from ringlet.models.vision.gemma4 import Gemma4UnifiedVision, Gemma4Vision
from ringlet.models.vision.qwen import Qwen3Vision, Qwen25Vision
from ringlet.models.vision.siglip import Gemma3Vision, Idefics3Vision
from ringlet.weights import WeightFile

__all__ = ["PROJECTORS", "VisionEncoder", "open_encoder", "projector_type"]

PROJECTORS: dict[str, type[VisionEncoder]] = {
    "gemma3": Gemma3Vision,
    "gemma4uv": Gemma4UnifiedVision,
    "gemma4v": Gemma4Vision,
    "idefics3": Idefics3Vision,
    "qwen2.5vl_merger": Qwen25Vision,
    "qwen3vl_merger": Qwen3Vision,
}


def projector_type(metadata: Metadata) -> str | None:
    return metadata.text("clip.vision.projector_type", metadata.text("clip.projector_type", None))


def open_encoder(projector: WeightFile, model: WeightFile, config: EngineConfig) -> VisionEncoder:
    """Open a projector's encoder, or raise `ModelError` if it cannot serve the language model."""
    if (kind := projector_type(projector.metadata)) is None:
        raise ModelError(f"{projector.path} is no projector. Name a file with mmproj in its name.")
    if kind not in PROJECTORS:
        raise ModelError(
            f"{projector.path} has the projector {kind[:80]!r}, which Ringlet cannot run; "
            f"choose one of {', '.join(PROJECTORS)}."
        )
    return PROJECTORS[kind](projector, model, config)
