"""Downloads a model by name from the Hugging Face hub, and caches conversions to GGUF. Private."""

from ringlet.hub.adapters import open_adapters
from ringlet.hub.locate import locate_checkpoint, locate_model

__all__ = ["locate_checkpoint", "locate_model", "open_adapters"]
