"""`Tower` reads a vision encoder's sizes and preprocessing, and builds what all projectors share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ringlet.convert.checkpoint import Checkpoint, flattened
from ringlet.convert.files import CONFIG, PREPROCESSOR, PROCESSOR
from ringlet.convert.recipe import MAX_LAYERS, Recipe, Source, size
from ringlet.errors import ModelError
from ringlet.gguf import Metadata

Sources = dict[str, Source]
_SPELLINGS = {"depth": "num_hidden_layers", "num_heads": "num_attention_heads", "mm_embed_dim": "hidden_size"}


class Tower:
    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, object]) -> None:
        """`defaults` are those of the config's class in `transformers`."""
        self.checkpoint, self.outer = checkpoint, Metadata(dict(flattened(checkpoint.json(CONFIG))))
        given = {_SPELLINGS.get(key, key): x for key, x in self.outer.under("vision_config.").items()}
        self.config = config = Metadata({**defaults, **given}, source="The vision_config in config.json")
        older = checkpoint.json(PREPROCESSOR, required=False)
        newer = Metadata(dict(flattened(checkpoint.json(PROCESSOR, required=False)))).under(
            "image_processor."
        )
        self.processor = Metadata({**dict(flattened(older)), **newer}, source="The image processor's config")
        self.layers, self.width = config.integer("num_hidden_layers"), size(config, "hidden_size")
        self.ffn, self.patch = config.integer("intermediate_size"), size(config, "patch_size")
        self.text_width = size(checkpoint.config, "hidden_size")
        if self.layers > MAX_LAYERS:
            raise ModelError(
                f"In config.json, the encoder has {self.layers} layers; restore the model's own."
            )

    def prefix_of(self, tensor: str) -> str:
        """Find what precedes a tensor's name, which differs between versions of `transformers`."""
        for name in self.checkpoint.shapes:
            if name.endswith(tensor):
                return name.removesuffix(tensor)
        raise ModelError(f"{self.checkpoint.folder} lacks the encoder's tensor {tensor}.")

    def blocks(self, block: Sources, prefix: str) -> Sources:
        return {
            f"v.blk.{index}.{name}": source.under(f"{prefix}{index}.")
            for index in range(self.layers)
            for name, source in block.items()
        }

    def recipe(
        self,
        projector: dict[str, Any],
        vision: dict[str, Any],
        sources: Sources,
        normalization: Sequence[Sequence[float]] = ((0.5,) * 3,) * 2,
    ) -> Recipe:
        """Add the keys that all have to those of the `projector`, and to those under `vision.`."""
        names = "image_mean", "image_std"
        if self.processor.flag("do_normalize", True):
            normalization = [self.processor.array(*each) for each in zip(names, normalization, strict=True)]  # type: ignore[misc]
        else:
            normalization = (0,) * 3, (1,) * 3
        shared = {
            "projection_dim": self.text_width,
            "patch_size": self.patch,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn,
            "block_count": self.layers,
            "attention.head_count": self.config.integer("num_attention_heads"),
            "attention.layer_norm_epsilon": self.config.number("layer_norm_eps", 1e-6),
            **{name: np.array(each, np.float32) for name, each in zip(names, normalization, strict=True)},
        }
        keys = {f"vision.{key}": value for key, value in (shared | vision).items()}
        return Recipe("clip", {"has_vision_encoder": True, **projector, **keys}, sources)


def norms(names: Mapping[str, str], width: int, *, biased: bool = True) -> Sources:
    """Return norms, given the checkpoint's name for each GGUF name."""
    kinds = ("weight", "bias") if biased else ("weight",)
    return {f"{x}.{kind}": Source(f"{y}.{kind}", (width,)) for x, y in names.items() for kind in kinds}


def under(prefix: str, sources: Sources) -> Sources:
    return {name: source.under(prefix) for name, source in sources.items()}
