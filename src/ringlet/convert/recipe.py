"""`Recipe` maps an architecture's checkpoint to GGUF. `Decoder` builds the parts that all decoders share."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.models.layers.rope import YARN_TURNS, yarn_magnitude
from ringlet.progress import note

Transform = Callable[[Tensor], Tensor]

MAX_LAYERS = 1 << 12  # A recipe is built before any tensor can expose a damaged count.
# Dynamic scaling starts only past `max_position_embeddings`, which is the file's context length.
ROPE_TYPES = "default", "dynamic", "linear", "yarn"
_ACTIVATION_ALIASES = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh"}


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


def plus_one(weight: Tensor) -> Tensor:
    """Add 1 to the weight of a norm that multiplies by 1 + w in the checkpoint."""
    return weight.float() + 1


@dataclass(frozen=True)
class Source:
    """Where one GGUF tensor comes from."""

    name: str  # in the checkpoint
    shape: tuple[int, ...]  # as the config implies it
    transform: Transform = unchanged  # maps `stored_shape` to `shape`
    keep_f32: bool = False  # a small, sensitive matrix that stays F32, as vectors do
    stored_shape: tuple[int, ...] | None = None  # the shape in the checkpoint, if it differs from `shape`
    packed_as: str | None = None  # the weight type of an already quantized tensor, which is kept
    alternative: "Source | None" = None  # for checkpoints that use another name or layout

    def under(self, prefix: str) -> "Source":
        other = self.alternative and self.alternative.under(prefix)
        return replace(self, name=prefix + self.name, alternative=other)

    def resolve(self, names: Container[str]) -> "Source":
        """Return whichever of this source and its alternative is in `names`, defaulting to this one."""
        other = self.alternative
        return other if other and self.name not in names and other.name in names else self


@dataclass(frozen=True)
class Recipe:
    architecture: str
    hyperparameters: dict[str, Any]  # GGUF keys, without the architecture's prefix
    sources: dict[str, Source]  # by GGUF name
    computed: dict[str, Tensor] = field(default_factory=dict)  # tensors computed from the config
    skipped: tuple[str, ...] = ()  # glob patterns of checkpoint tensors that text generation does not use
    mtp_block: dict[str, Source] = field(default_factory=dict)  # optional: many fine-tunes drop it
    mtp_keys: dict[str, Any] = field(default_factory=dict)  # the keys that change with that block
    stored_keys: dict[str, str] = field(default_factory=dict)  # keys that are integer tensors, by name


def size(config: Metadata, key: str, default: int | None = None) -> int:
    value = config.integer(key) if default is None else config.integer(key, default)
    if not 0 < value < 2**32:
        raise ModelError(f"In config.json, {key} is {value}; restore the model's own config.")
    return value


class Decoder:
    """Reads a decoder's sizes from a `transformers` config, and derives its GGUF keys and tensors."""

    ffn_key = "intermediate_size"
    yarn_truncates = True

    def __init__(self, config: Metadata, activation: str = "silu") -> None:
        named = config.text("hidden_activation", config.text("hidden_act", activation))
        if _ACTIVATION_ALIASES.get(named, named) != activation:
            raise ModelError(
                f"Ringlet cannot convert the activation {named!r}; use a model with {activation}."
            )
        self.config = config
        self.layers = size(config, "num_hidden_layers")
        if self.layers > MAX_LAYERS:
            raise ModelError(f"In config.json, num_hidden_layers is {self.layers}; restore the model's own.")
        self.vocabulary = size(config, "vocab_size")
        self.width = size(config, "hidden_size")
        self.ffn = size(config, self.ffn_key)
        self.heads = size(config, "num_attention_heads")
        self.kv_heads = size(config, "num_key_value_heads", self.heads)
        self.head_size = size(config, "head_dim", self.width // self.heads)
        self.rope = config.under("rope_parameters.")
        self.rope_base = self.rope.number("rope_theta", 10_000.0)

    def rope_type(self, *supported: str) -> str:
        name = self.rope.text("rope_type", self.rope.text("type", "default"))
        if name not in supported:
            raise ModelError(
                f"Ringlet cannot convert the RoPE scaling {name!r}; use one of {', '.join(supported)}."
            )
        return name

    def rope_scaling(self, *others: str) -> dict[str, Any]:
        """Return the GGUF keys for linear or YaRN scaling. `others` are types that the caller handles."""
        kind = self.rope_type(*ROPE_TYPES, *others)
        if kind not in ("linear", "yarn"):
            return {}
        if kind == "yarn" and "factor" not in self.rope:
            original = size(self.rope, "original_max_position_embeddings")
            factor = size(self.config, "max_position_embeddings") / original
        else:
            factor = self.rope.number("factor")
        if factor < 1:
            raise ModelError(f"In config.json, RoPE's factor is {factor}; restore the model's own config.")
        keys = {"type": kind, "factor": factor} | (self._yarn(factor) if kind == "yarn" else {})
        return {f"rope.scaling.{key}": value for key, value in keys.items()}

    def _yarn(self, factor: float) -> dict[str, Any]:
        if (truncates := self.rope.get("truncate", True)) != self.yarn_truncates:
            raise ModelError(f"GGUF cannot hold YaRN with truncate {truncates}; use a model without it.")
        turns = {key: self.rope.number(key, 0.0) or usual for key, usual in YARN_TURNS.items()}
        wanted = implied = yarn_magnitude(factor)
        above, below = self.rope.number("mscale", 0.0), self.rope.number("mscale_all_dim", 0.0)
        if above > 0 and below > 0:
            wanted = (1 + above * (implied - 1)) / (1 + below * (implied - 1))
        return {
            "original_context_length": size(self.rope, "original_max_position_embeddings"),
            "attn_factor": self.rope.number("attention_factor", wanted) / implied,
            **{f"yarn_{key}": count for key, count in turns.items() if count != YARN_TURNS[key]},
        }

    def mrope_sections(self, default: list[int]) -> np.ndarray:
        """Return the pairs that M-RoPE gives to time, row and column. llama.cpp wants a fourth count."""
        return np.array([*self.rope.array("mrope_section", default), 0][:4], np.int32)

    def warn_of_dropped_window(self) -> None:
        """Warn if the model uses a sliding window, for a GGUF architecture that cannot store one."""
        trained = size(self.config, "max_position_embeddings")
        window = self.config.integer("sliding_window", trained)
        if window < trained and self.config.flag("use_sliding_window", True):
            note(f"GGUF drops this model's sliding window, so its results differ past {window} tokens.")

    def sizes(self) -> dict[str, Any]:
        return {
            "block_count": self.layers,
            "context_length": size(self.config, "max_position_embeddings"),
            "vocab_size": self.vocabulary,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn,
            "attention.head_count": self.heads,
        }

    def hyperparameters(self) -> dict[str, Any]:
        return self.sizes() | {
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.config.number("rms_norm_eps"),
            "rope.freq_base": self.rope_base,
            "rope.dimension_count": self.head_size,
        }

    def sources(self, layers: list[dict[str, Source]], norm: Transform = unchanged) -> dict[str, Source]:
        """Return all of the model's tensors, given each layer's tensors named relative to the layer."""
        sources = {"token_embd.weight": Source("model.embed_tokens.weight", (self.vocabulary, self.width))}
        for index, layer in enumerate(layers):
            for name, source in layer.items():
                sources[f"blk.{index}.{name}"] = source.under(f"model.layers.{index}.")
        return sources | {
            "output_norm.weight": Source("model.norm.weight", (self.width,), norm),
            "output.weight": Source("lm_head.weight", (self.vocabulary, self.width)),
        }

    def norms(self, transform: Transform = unchanged) -> dict[str, Source]:
        names = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
        return self.named_norms(names, transform)

    def sandwich_norms(self, transform: Transform = unchanged) -> dict[str, Source]:
        """Return Gemma's four norms, one on each side of each branch."""
        names = {
            "attn_norm": "input_layernorm",
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        }
        return self.named_norms(names, transform)

    def named_norms(self, names: dict[str, str], transform: Transform = unchanged) -> dict[str, Source]:
        """Return norms of the model's width, given the checkpoint's name for each GGUF name."""
        return {f"{x}.weight": Source(f"{y}.weight", (self.width,), transform) for x, y in names.items()}

    def head_norms(self, transform: Transform = unchanged) -> dict[str, Source]:
        return {
            f"attn_{x}_norm.weight": Source(f"self_attn.{x}_norm.weight", (self.head_size,), transform)
            for x in "qk"
        }

    def attention(self, permute: Transform = unchanged, *, qkv_biases: bool = False) -> dict[str, Source]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        biased = self.config.flag("attention_bias", False) and not qkv_biases
        return (
            linear("attn_q", "self_attn.q_proj", queries, self.width, biased or qkv_biases, permute)
            | linear("attn_k", "self_attn.k_proj", keys, self.width, biased or qkv_biases, permute)
            | linear("attn_v", "self_attn.v_proj", keys, self.width, biased or qkv_biases)
            | linear("attn_output", "self_attn.o_proj", self.width, queries, biased)
        )

    def feed_forward(self) -> dict[str, Source]:
        return self.gated_mlp(self.ffn)

    def gated_mlp(self, inner: int, module: str = "mlp", suffix: str = "") -> dict[str, Source]:
        biased = self.config.flag("mlp_bias", False)
        return (
            linear(f"ffn_gate{suffix}", f"{module}.gate_proj", inner, self.width, biased)
            | linear(f"ffn_up{suffix}", f"{module}.up_proj", inner, self.width, biased)
            | linear(f"ffn_down{suffix}", f"{module}.down_proj", self.width, inner, biased)
        )


def require(config: Metadata, architecture: str, **implied: object) -> None:
    """Refuse a config that differs from what GGUF implies for an architecture."""
    for key, value in implied.items():
        if config.get(key, value) != value:
            raise ModelError(
                f"GGUF cannot hold a {architecture} whose {key} is {config[key]}; use a model with {value}."
            )


def per_layer(size: int, present: Sequence[bool]) -> np.ndarray:
    """List a size by layer, with 0 for the layers that lack that part."""
    return np.where(present, size, 0).astype(np.int32)


def layer_types(model: Decoder, key: str, *known: str) -> list[str]:
    kinds = model.config.texts(key)
    if len(kinds) != model.layers or not set(kinds) <= set(known):
        raise ModelError(f"In config.json, {key} must give each layer one of {', '.join(known)}; correct it.")
    return kinds


def sliding_layers(model: Decoder, default: list[bool]) -> list[bool]:
    """Tell for each layer whether it has a sliding window."""
    kinds = model.config.array("layer_types", None)
    if kinds is not None and len(kinds) != model.layers:
        raise ModelError("In config.json, layer_types does not list each layer; restore the model's own.")
    return default if kinds is None else [kind == "sliding_attention" for kind in kinds]


def full_attention_period(model: Decoder, default: int) -> int:
    """Return n such that every n-th layer uses full attention."""
    if "layer_types" not in model.config:
        return default
    # Releases of `transformers` differ in what they call a layer with an indexer.
    names = "full_attention", "indexed_attention", "qwen_sparse_attention"
    attends = [kind in names for kind in model.config.array("layer_types")]
    period = [*attends, True].index(True) + 1
    if attends != [(index + 1) % period == 0 for index in range(model.layers)]:
        raise ModelError(
            "Ringlet cannot convert these layer_types; use a model with evenly spaced attention."
        )
    return period


def linear(
    name: str, origin: str, rows: int, width: int, biased: bool = False, transform: Transform = unchanged
) -> dict[str, Source]:
    weight = {f"{name}.weight": Source(f"{origin}.weight", (rows, width), transform)}
    return weight | ({f"{name}.bias": Source(f"{origin}.bias", (rows,), transform)} if biased else {})
