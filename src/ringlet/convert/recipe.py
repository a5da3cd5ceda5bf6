"""How an architecture describes its conversion, and the parts that all decoders share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ringlet.errors import ModelError
from ringlet.gguf import Metadata

Edit = Callable[[Tensor], Tensor]


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Source:
    """Where one GGUF tensor comes from."""

    name: str  # in the checkpoint
    shape: tuple[int, ...]  # as the config implies it
    edit: Edit = unchanged  # keeps the shape
    exact: bool = False  # a small, sensitive matrix that stays F32, as vectors do


@dataclass(frozen=True)
class Recipe:
    architecture: str
    hyperparameters: dict[str, Any]  # GGUF keys, less the architecture's prefix
    sources: dict[str, Source]  # by GGUF name
    computed: dict[str, Tensor] = field(default_factory=dict)  # tensors that the config alone gives
    skipped: tuple[str, ...] = ()  # glob patterns of checkpoint tensors that text generation does not use


def size(config: Metadata, key: str, default: int | None = None) -> int:
    value = config.integer(key) if default is None else config.integer(key, default)
    if value <= 0:
        raise ModelError(f"In config.json, {key} is {value}; restore the model's own config.")
    return value


class Decoder:
    """The sizes in a `transformers` config, and the keys and tensors that follow from them alone."""

    def __init__(self, config: Metadata) -> None:
        if (activation := config.text("hidden_act", "silu")) != "silu":
            raise ModelError(f"Ringlet cannot convert the activation {activation!r}; use a SiLU model.")
        self.config = config
        self.layers = size(config, "num_hidden_layers")
        self.vocabulary = size(config, "vocab_size")
        self.width = size(config, "hidden_size")
        self.ffn = size(config, "intermediate_size")
        self.heads = size(config, "num_attention_heads")
        self.kv_heads = size(config, "num_key_value_heads", self.heads)
        self.head_size = size(config, "head_dim", self.width // self.heads)

        # transformers 5 gathers in `rope_parameters` what was at the top level and in `rope_scaling`.
        rope = {**config, **config.under("rope_scaling."), **config.under("rope_parameters.")}
        self.rope = Metadata(rope, source="config.json")
        self.rope_base = self.rope.number("rope_theta", 10_000.0)

    def rope_type(self, *supported: str) -> str:
        name = self.rope.text("rope_type", self.rope.text("type", "default"))
        if name not in supported:
            raise ModelError(
                f"Ringlet cannot convert the RoPE scaling {name!r}; use one of {', '.join(supported)}."
            )
        return name

    def hyperparameters(self) -> dict[str, Any]:
        return {
            "block_count": self.layers,
            "context_length": size(self.config, "max_position_embeddings"),
            "vocab_size": self.vocabulary,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.config.number("rms_norm_eps"),
            "rope.freq_base": self.rope_base,
            "rope.dimension_count": self.head_size,
        }

    def sources(self, layers: list[dict[str, Source]], norm: Edit = unchanged) -> dict[str, Source]:
        """The whole model, given each layer's own tensors under their names within the layer."""
        sources = {"token_embd.weight": Source("model.embed_tokens.weight", (self.vocabulary, self.width))}
        for index, layer in enumerate(layers):
            for name, source in (layer | self._swiglu()).items():
                sources[f"blk.{index}.{name}"] = replace(source, name=f"model.layers.{index}.{source.name}")
        return sources | {
            "output_norm.weight": Source("model.norm.weight", (self.width,), norm),
            "output.weight": Source("lm_head.weight", (self.vocabulary, self.width)),
        }

    def _swiglu(self) -> dict[str, Source]:
        return {
            "ffn_gate.weight": Source("mlp.gate_proj.weight", (self.ffn, self.width)),
            "ffn_up.weight": Source("mlp.up_proj.weight", (self.ffn, self.width)),
            "ffn_down.weight": Source("mlp.down_proj.weight", (self.width, self.ffn)),
        }
