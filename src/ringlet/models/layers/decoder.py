"""What decoder-only models share: the embedding, a stack of layers, and the head."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ringlet.errors import ModelError
from ringlet.graph.ops.attention import Attention, Rope
from ringlet.graph.ops.norm import RMSNormWeight
from ringlet.graph.ops.pictures import InsertPictures
from ringlet.graph.trace import Rows, Tracer, apply, columns, norm, swiglu
from ringlet.models.layers import ollama
from ringlet.models.layers.linear import Projection, look_up, project, project_pair
from ringlet.models.layers.pooling import Pooling, Task
from ringlet.models.layers.rope import (
    YARN_TURNS,
    inverse_frequencies,
    mrope_axes,
    yarn_magnitude,
    yarn_scaling,
)
from ringlet.models.layers.tensors import Tensors
from ringlet.weights import WeightFile

MAX_HEAD_DIM = 1 << 16  # RoPE's table is made before any tensor's shape can expose a damaged size.
MAX_WINDOW = 1 << 30  # Positions are int32.
EPSILON_KEYS = (
    "attention.layer_norm_rms_epsilon",
    "attention.layer_norm_epsilon",
)  # The last is Nemotron's and BERT's.
CALIBRATIONS = (".input_scale", ".k_scale", ".v_scale")  # unused scales for fp4 or fp8 activations and caches
# Some embedding models have the layers of these architectures, with attention in both directions.
BIDIRECTIONAL = "llama", "mistral3", "qwen2", "qwen3"


class Decoder(ABC):
    qk_norm = False  # whether each head of q and k is normalized before RoPE
    listed_keys: tuple[str, ...] = ()  # the head counts that may differ by layer
    has_mtp_layer = False  # whether the architecture defines `mtp_layer`
    last_stage_layers = 1  # The last so many layers share caches, so one device must run them all.
    causal = True
    picture_planes = 1  # the embeddings that a vision encoder gives for one token

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        """Read the metadata. `context` is the requested length, by which some models choose their RoPE."""
        self.file, self.keys = file, ollama.usual_keys(file, self.listed_keys)
        eps_key = next((key for key in EPSILON_KEYS if key in self.keys), EPSILON_KEYS[0])
        self.tensors = Tensors(file, self.keys.number(eps_key))
        self.blocks = self.size("block_count")
        self.depth = self.blocks - self.keys.integer("nextn_predict_layers", 0)
        self.trained_context = self.size("context_length")
        self.context = context or self.trained_context
        self.width = self.size("embedding_length")
        self.heads = self.size("attention.head_count")
        self.kv_heads = self.size_in_layer(0, "attention.head_count_kv", self.heads)
        self.head_dim = self.size("attention.key_length", self.width // self.heads)
        self.require(self.tensors.eps >= 0, f"a negative {eps_key}")
        self.require(0 < self.depth <= self.blocks, "a nextn_predict_layers that its blocks do not allow")
        self.require(self.head_dim <= MAX_HEAD_DIM, f"heads of {self.head_dim} dimensions")
        self.require(self.heads % self.kv_heads == 0, "heads that its KV heads do not divide")
        self.vocabulary = file.packed("token_embd.weight").rows
        self.table = self.tensors.table("token_embd", self.vocabulary, self.width)
        self.task, self.pooling = self.read_task()
        if self.causal and not self.keys.flag("attention.causal", True):
            self.require(file.architecture in BIDIRECTIONAL, "false for attention.causal")
            self.require(self.task != Task.GENERATE, "false for attention.causal and no pooling_type")
            self.causal = False
        self.sees = file.projector is not None

    @property
    def rope_follows_context(self) -> bool:
        return "rope_factors_long" in self.tensors

    @property
    def ffn_width(self) -> int:
        """The feed-forward width. It is read lazily, because a file with only MoE layers may lack it."""
        return self.size("feed_forward_length")

    @property
    def hidden_width(self) -> int:
        """The width of the last layer's output."""
        return self.width

    @property
    def stage_width(self) -> int:
        """The width of what one pipeline stage hands to the next."""
        return self.hidden_width

    @abstractmethod
    def layer(self, index: int, w: Tensors, x: Rows) -> Rows: ...

    def embed(self, tokens: Tracer) -> Rows:
        return look_up(tokens, self.table)

    def with_pictures(self, x: Rows, plane: int = 0) -> Rows:
        """Put the first of the pictures' embeddings in their placeholders' rows, or add a later one."""
        if not (self.sees and plane < self.picture_planes):
            return x
        planes = x.tracer.side_input(self.picture_planes * self.width)
        return apply(InsertPictures(adds=plane > 0), x, columns(planes, plane * self.width, self.width))

    def layers(self, x: Rows, indices: range) -> Rows:
        for index in indices:
            x = self.layer(index, self.tensors.of_layer(index), x)
        return self.final_norm(x) if self.pooling and self.depth - 1 in indices else x

    def head(self, x: Rows) -> Rows:
        return project(self.final_norm(x), self.output)

    def pooled_head(self, x: Rows) -> Rows:
        """Turn a pooled row into an embedding, by sentence-transformers' dense layers, or into logits."""
        self.tensors.skip("output")
        if self.task == Task.RERANK:
            return self.classify(x)
        for name in "dense_2", "dense_3":
            if name in self.tensors:
                x = project(x, self.tensors.projection(name, self.rows_of(name), x.width))
        return x

    def classify(self, x: Rows) -> Rows:
        """Return the logits of "yes" and "no"."""
        return project(x, self.tensors.projection("cls.output", 2, self.width))

    def read_task(self) -> tuple[Task, Pooling]:
        pooling = self.read_pooling("pooling_type", Pooling.NONE)
        if pooling == Pooling.RANK:
            return Task.RERANK, Pooling.LAST
        return Task.EMBED if pooling else Task.GENERATE, pooling

    def read_pooling(self, key: str, default: Pooling) -> Pooling:
        number = self.keys.integer(key, default)
        self.require(0 <= number <= Pooling.RANK, f"{number} for {key}")
        return Pooling(number)

    def rows_of(self, name: str) -> int:
        return self.file.packed(f"{name}.weight").rows

    def final_norm(self, x: Rows) -> Rows:
        return norm(x, self.tensors.gain("output_norm", self.width))

    @cached_property
    def output(self) -> Projection:
        w = self.tensors
        if "output" in w:
            return w.projection("output", self.vocabulary, self.width)
        bias = w.floats("output.bias", self.vocabulary) if w.has("output.bias") else None
        loras = w.loras("output", self.vocabulary, self.width)  # The embedding's change only the lookup.
        return replace(self.table, loras=loras, bias=bias)

    def mtp_block(self) -> Callable[[Rows], tuple[Rows, Rows]] | None:
        """Return the file's multi-token prediction block, if any: hidden state -> (next state, logits)."""
        name = f"blk.{self.depth}.nextn.eh_proj.weight"
        whole = name in self.file.shapes and self.width % self.file.packed(name).type.block == 0
        return self.predict_next if self.has_mtp_layer and whole and not self.file.rotation(name) else None

    def predict_next(self, state: Rows) -> tuple[Rows, Rows]:
        w, width, words = self.tensors.of_layer(self.depth), self.width, self.vocabulary
        token, state = self.mtp_token(w, state.tracer), norm(state, w.gain("nextn.hnorm", width))
        x = self.mtp_layer(w, project_pair(token, state, w.projection("nextn.eh_proj", width, 2 * width)))
        own_norm, own_head = "nextn.shared_head_norm", "nextn.shared_head_head"
        x = norm(x, w.gain(own_norm, width)) if own_norm in w else self.final_norm(x)
        return x, project(x, w.projection(own_head, words, width) if own_head in w else self.output)

    def mtp_state(self, x: Rows) -> Rows:
        """Return the state from which the MTP block drafts, given the last layer's output."""
        return self.final_norm(x)

    def mtp_token(self, w: Tensors, tokens: Tracer) -> Rows:
        own = "nextn.embed_tokens"
        table = w.table(own, self.vocabulary, self.width) if own in w else self.table
        return norm(look_up(tokens, table), w.gain("nextn.enorm", self.width))

    def mtp_layer(self, w: Tensors, x: Rows) -> Rows:
        return self.layer(self.depth, w, x)

    def self_attention(self, w: Tensors, x: Rows, rope: Rope | None, **options: Any) -> Rows:
        attended = self.attend(w, *self.qkv(w, x), rope, **options)
        return project(attended, w.projection("attn_output", self.width, attended.width))

    def qkv(self, w: Tensors, x: Rows) -> tuple[Rows, Rows, Rows]:
        wide, narrow = self.heads * self.head_dim, self.kv_heads * self.head_dim
        qkv = w.projections("attn_qkv", {"attn_q": wide, "attn_k": narrow, "attn_v": narrow}, self.width)
        q, k, v = (project(x, each) for each in qkv)
        return q, k, v

    def attend(
        self,
        w: Tensors,
        q: Rows,
        k: Rows,
        v: Rows,
        rope: Rope | None,
        listed: Rows | None = None,
        **options: Any,
    ) -> Rows:
        """Apply the QK norm and RoPE, where the layer has them, then `Attention` with these options."""
        if self.qk_norm:
            q = norm(q, w.gain("attn_q_norm", self.head_dim))
            k = norm(k, w.gain("attn_k_norm", self.head_dim))
        if rope:
            q, k = apply(rope, q), apply(rope, k)
        # An encoder reads no key in a later step, so its layers take turns in one cache.
        cache = f"{w.prefix}kv" if self.causal else "kv"
        attention = Attention(cache, self.heads, self.kv_heads, self.head_dim, causal=self.causal, **options)
        if listed:
            return apply(replace(attention, listed=listed.width), q, k, v, listed)
        return apply(attention, q, k, v)

    def unit_gain(self, width: int) -> RMSNormWeight:
        """Return the gain of a norm that has no weights."""
        return RMSNormWeight(np.ones(width, np.float32), self.tensors.eps)

    def feed_forward(self, w: Tensors, x: Rows, gating: Callable[[Rows, Rows], Rows] = swiglu) -> Rows:
        self.require(not self.keys.integer("expert_count", 0), "experts")
        return self.dense_feed_forward(w, x, gating)

    def dense_feed_forward(self, w: Tensors, x: Rows, gating: Callable[[Rows, Rows], Rows]) -> Rows:
        gate, up = (project(x, each) for each in self.gate_and_up(w))
        return project(gating(gate, up), w.projection("ffn_down", self.width, self.ffn_width))

    def gate_and_up(self, w: Tensors) -> list[Projection]:
        return [w.projection(name, self.ffn_width, self.width) for name in ("ffn_gate", "ffn_up")]

    def read_rope(self, *, adjacent: bool, whole_pairs: bool = True) -> Rope:
        keys, w = self.keys, self.tensors
        base, dims = self.rope_base("rope.freq_base"), self.rope_dims()
        scaling = keys.text("rope.scaling.type", "linear")
        known = scaling in ("none", "linear", "yarn", "longrope")
        self.require(known, f"RoPE scaling of the type {scaling!r}")
        factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0.0)) or 1.0
        original = self.size("rope.scaling.original_context_length", self.trained_context)
        self.require(factor > 0, f"{factor} for rope.scaling.factor")

        frequencies, magnitude = inverse_frequencies(base, dims), keys.number("rope.scaling.attn_factor", 1.0)
        if scaling == "yarn":
            turns = [keys.number(f"rope.scaling.yarn_{key}", usual) for key, usual in YARN_TURNS.items()]
            self.require(min(turns) > 0, f"{min(turns)} for an end of YaRN's ramp")
            frequencies *= yarn_scaling(base, dims, factor, original, turns, whole_pairs)
            magnitude *= yarn_magnitude(factor)
        elif scaling != "none":
            frequencies /= factor
        if "rope_freqs" in w:  # Llama 3
            frequencies /= w.floats("rope_freqs.weight", dims // 2)
        if self.rope_follows_context:  # All positions share one choice, or cached keys would go stale.
            long, short = (w.floats(f"rope_factors_{kind}.weight", dims // 2) for kind in ("long", "short"))
            frequencies /= long if self.context > original else short
        return Rope(self.head_dim, frequencies, adjacent, magnitude)

    def with_mrope(self, rope: Rope, *, interleaved: bool) -> Rope:
        """Give each pair its axis. A text's coordinates are equal, so only a model that sees needs it."""
        if not self.sees:
            return rope
        sections = self.keys.numbers("rope.dimension_sections")
        self.require(len(sections) >= 3, "too few rope.dimension_sections")
        return replace(rope, axes=mrope_axes(len(rope.frequencies), sections[:3], interleaved))

    def rope_base(self, key: str) -> float:
        base = self.keys.number(key, 10000.0)
        self.require(base > 1, f"{base} for {key}")
        return base

    def rope_dims(self) -> int:
        dims = self.size("rope.dimension_count", self.head_dim)
        fits = dims % 2 == 0 and dims <= self.head_dim
        self.require(fits, f"RoPE over {dims} dimensions of {self.head_dim}")
        return dims

    def read_window(self) -> int | None:
        window = self.keys.integer("attention.sliding_window", 0)
        self.require(0 <= window <= MAX_WINDOW, f"{window} for attention.sliding_window")
        return window or None

    def slides(self, index: int, period: int) -> bool:
        """Tell whether a layer has a sliding window. The file gives a flag for each layer, or a period."""
        key = "attention.sliding_window_pattern"
        if isinstance(flags := self.keys.get(key), np.ndarray) and len(flags) == self.depth:
            return bool(flags[index])
        return (index + 1) % self.size(key, period) > 0

    def size_in_layer(self, index: int, key: str, default: int | None = None) -> int:
        """Read a size that the file gives once, or lists by layer."""
        if not isinstance(sizes := self.keys.get(key), np.ndarray):
            return self.size(key, default)
        valid = len(sizes) == self.blocks and sizes.dtype.kind in "iu" and sizes[index] > 0
        self.require(valid, f"no size for layer {index} in {key}")
        return int(sizes[index])

    def size(self, key: str, default: int | None = None) -> int:
        value = self.keys.integer(key) if default is None else self.keys.integer(key, default)
        self.require(value > 0, f"{value} for {key}")
        return value

    def require(self, condition: bool, otherwise: str) -> None:
        if not condition:
            raise ModelError(
                f"{self.file.path} has {otherwise}, which Ringlet cannot run; choose another file."
            )

    def check_nothing_is_left(self) -> None:
        """Refuse tensors that tracing left unused. Ignoring one, such as a bias, would be silently wrong."""
        for name in self.file.shapes:
            other_part = self._is_mtp(name) or name.startswith(ollama.OTHER_PARTS)
            needless = other_part or name.endswith(CALIBRATIONS)
            self.require(name in self.tensors.used or needless, f"the tensor {name!r}")
        for adapter in self.file.adapters:
            if unused := [name for name in adapter.targets - self.tensors.adapted if not self._is_mtp(name)]:
                raise adapter.refusal(f"changes {min(unused)!r}, which is no dense matrix of the model")

    def _is_mtp(self, tensor: str) -> bool:
        kind, _, rest = tensor.partition(".")
        index = rest.partition(".")[0]
        return kind == "blk" and index.isdecimal() and self.depth <= int(index) < self.blocks
