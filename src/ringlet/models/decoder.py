"""What decoder-only models share: the embedding, a stack of layers, and the head."""

from abc import ABC, abstractmethod

import torch

from ringlet.errors import ModelError
from ringlet.graph.trace import Rows, Tape, embed, linear, norm, swiglu
from ringlet.models.tensors import Tensors
from ringlet.ops.flash_attention import Rope
from ringlet.weights import WeightFile

WIDEST_HEAD = 1 << 16  # RoPE's table is made before any tensor's shape can show a damaged size


class Decoder(ABC):
    def __init__(self, file: WeightFile) -> None:
        self.file, self.keys = file, file.metadata.under(f"{file.architecture}.")
        self.tensors = Tensors(file, self.keys.number("attention.layer_norm_rms_epsilon"))
        self.blocks = self.size("block_count")
        self.depth = self.blocks - self.keys.integer("nextn_predict_layers", 0)
        self.trained_context = self.size("context_length")
        self.width, self.ffn_width = self.size("embedding_length"), self.size("feed_forward_length")
        self.heads = self.size("attention.head_count")
        self.kv_heads = self.size("attention.head_count_kv", self.heads)
        self.head_dim = self.size("attention.key_length", self.width // self.heads)
        self.require(self.tensors.eps >= 0, "a negative attention.layer_norm_rms_epsilon")
        self.require(0 < self.depth <= self.blocks, "a nextn_predict_layers that its blocks do not allow")
        self.require(self.head_dim <= WIDEST_HEAD, f"heads of {self.head_dim} dimensions")
        self.require(self.heads % self.kv_heads == 0, "heads that its KV heads do not divide")
        self.require(not self.keys.integer("expert_count", 0), "experts")
        self.vocabulary = file.packed("token_embd.weight").rows
        self.table = self.tensors.matrix("token_embd", self.vocabulary, self.width)

    @abstractmethod
    def layer(self, index: int, w: Tensors, x: Rows) -> Rows: ...

    def embed(self, tokens: Tape) -> Rows:
        return embed(tokens, self.table)

    def layers(self, x: Rows, indices: range) -> Rows:
        for index in indices:
            x = self.layer(index, self.tensors.of_layer(index), x)
        return x

    def head(self, x: Rows) -> Rows:
        w = self.tensors
        output = w.matrix("output", self.vocabulary, self.width) if "output" in w else self.table
        return linear(norm(x, w.gain("output_norm", self.width)), output)

    def feed_forward(self, w: Tensors, x: Rows) -> Rows:
        gate, up = (linear(x, w.matrix(name, self.ffn_width, self.width)) for name in ("ffn_gate", "ffn_up"))
        return linear(swiglu(gate, up), w.matrix("ffn_down", self.width, self.ffn_width))

    def read_rope(self, *, adjacent: bool) -> Rope:
        dims = self.size("rope.dimension_count", self.head_dim)
        self.require(
            dims % 2 == 0 and dims <= self.head_dim, f"RoPE over {dims} dimensions of {self.head_dim}"
        )
        scaling = self.keys.text("rope.scaling.type", "linear")
        self.require(scaling in ("none", "linear"), f"RoPE scaling of the type {scaling!r}")
        base = self.keys.number("rope.freq_base", 10000.0)
        self.require(base >= 1, f"{base} for rope.freq_base")
        frequencies = 1 / base ** (torch.arange(0, dims, 2, dtype=torch.float32, device="cpu") / dims)
        if scaling == "linear":
            frequencies /= self.keys.number("rope.scaling.factor", 1.0) or 1.0
        if "rope_freqs" in self.tensors:
            frequencies /= self.tensors.floats("rope_freqs.weight", dims // 2)
        return Rope(frequencies, adjacent)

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
        """After tracing. An ignored tensor, such as a bias, would make the output wrong in silence."""
        for name in self.file.shapes:
            kind, _, rest = name.partition(".")
            drafts = (
                kind == "blk"
                and (index := rest.partition(".")[0]).isdecimal()
                and self.depth <= int(index) < self.blocks
            )
            self.require(name in self.tensors.used or drafts, f"the tensor {name!r}")
