"""Converts a checkpoint's vision encoder to a projector, in the layout of llama.cpp's `mmproj` files."""

from collections.abc import Callable

from ringlet.convert.checkpoint import Checkpoint
from ringlet.convert.recipe import Recipe
from ringlet.convert.vision import gemma4, qwen, siglip

# Keyed by the outer `model_type` in config.json.
PROJECTOR_RECIPES: dict[str, Callable[[Checkpoint], Recipe]] = {
    "gemma3": siglip.gemma3,
    "gemma4": gemma4.recipe,
    "gemma4_unified": gemma4.unified,
    "idefics3": siglip.idefics3,
    "qwen2_5_vl": qwen.qwen25,
    "qwen3_5": qwen.qwen3,
    "qwen3_5_moe": qwen.qwen3,
    "qwen3_vl": qwen.qwen3,
    "qwen3_vl_moe": qwen.qwen3,
    "smolvlm": siglip.idefics3,
}
