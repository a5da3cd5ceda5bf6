"""Qwen3.8-Flash-Next: Qwen3.5's mixture over several residual streams, with n-grams and sparse attention."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from ringlet.graph.ops.attention import Rope
from ringlet.graph.ops.indexer import Indexer
from ringlet.graph.ops.ngram import NgramEmbed
from ringlet.graph.ops.norm import GroupRMSNorm
from ringlet.graph.ops.ssm import CausalConv1d
from ringlet.graph.ops.state import PAGE
from ringlet.graph.ops.streams import GateStreams, ReadStreams, WriteStreams
from ringlet.graph.trace import Rows, Tracer, add_bias, apply, concat, norm, scale, sigmoid_gate, split
from ringlet.models.layers.linear import halves, project
from ringlet.models.layers.tensors import Tensors
from ringlet.models.moe import Qwen35Moe
from ringlet.progress import note
from ringlet.weights import WeightFile

MAX_STREAMS, MAX_NGRAM, MAX_BUDGET = 64, 16, 1 << 16  # These are used before any tensor can expose damage.


@cache
def _note_dense_attention(path: Path) -> None:
    note(
        f"{path.name} has only 0 for attention.compress_ratios, so attention is dense, which is wrong "
        "beyond the indexer's budget; convert it again with `ringlet convert`."
    )


class Qwen4Exp(Qwen35Moe):
    delta_gate = staticmethod(sigmoid_gate)

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.streams, self.rank = self.size("hyper_connection.count"), self.size("hyper_connection.low_rank")
        self.require(self.streams <= MAX_STREAMS, f"{self.streams} residual streams")
        if not np.any(self.keys.numbers("attention.compress_ratios")[: self.depth]):
            _note_dense_attention(file.path)

    @property
    def hidden_width(self) -> int:
        return self.streams * self.width

    def embed(self, tokens: Tracer) -> Rows:
        return concat(*[super().embed(tokens)] * self.streams)

    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        if index in self.keys.numbers("ple.layers", ()):
            x += self.ngrams(w, x)
        return super().layer(index, w, x)

    def block(self, mixer: Callable[[Tensors, Rows], Rows], w: Tensors, x: Rows) -> Rows:
        for name, branch in ("hc_attn", mixer), ("hc_ffn", self.feed_forward):
            u, gates = self.read(w, name, x, {f"{name}_inject": self.streams})
            x = apply(WriteStreams(self.streams), x, gates, branch(w, u))
        return x

    def final_norm(self, x: Rows) -> Rows:
        return self.read(self.tensors, "output_hc", x, {})[0]

    def read(self, w: Tensors, name: str, x: Rows, more: dict[str, int]) -> list[Rows]:
        """Return a gated mean of the streams, then the projections that `more` names."""
        y = self.each_normed(
            w, f"{name}_norm", x, 1 / self.streams
        )  # All that reads it divides by the count.
        heights = {f"{name}_down": self.rank} | more
        low, *others = (project(y, each) for each in w.projections(f"{name}_down_inject", heights, x.width))
        gates = project(sigmoid_gate(low, low), w.projection(f"{name}_up", x.width, self.rank))
        return [apply(ReadStreams(self.streams), gates, y), *others]

    def each_normed(self, w: Tensors, name: str, x: Rows, factor: float = 1) -> Rows:
        gains = w.floats(f"{name}.weight", x.width).reshape(self.streams, self.width)
        return apply(GroupRMSNorm(gains * np.float32(factor), w.eps), x)

    def attention(self, w: Tensors, x: Rows, listed: Rows | None = None) -> Rows:
        if not np.any(self.keys.numbers("attention.compress_ratios")[w.layer : w.layer + 1]):
            w.skip(*(f"indexer.{x}_{kind}" for x in "qk" for kind in ("proj", "norm")))
            return super().attention(w, x)
        heads, d = self.size("attention.indexer.head_count"), self.size("attention.indexer.key_length")
        budget, block = (
            self.size("attention.indexer.top_k"),
            self.size_in_layer(w.layer, "attention.compress_ratios"),
        )
        self.require(
            PAGE % block == budget % block == 0 and budget <= MAX_BUDGET,
            f"{budget} keys in blocks of {block}",
        )
        self.require(2 * len(self.rope.frequencies) <= d, f"an indexer of {d} dimensions")
        q = project(x, w.projection("indexer.q_proj", heads * d, self.width))
        k = project(x, w.projection("indexer.k_proj", d, self.width))
        rope = Rope(d, self.rope.frequencies, self.rope.adjacent, self.rope.magnitude)
        indexer = Indexer(
            f"{w.prefix}index", heads, block, budget // block, w.gain("indexer.k_norm", d), rope
        )
        return super().attention(w, x, apply(indexer, apply(rope, norm(q, w.gain("indexer.q_norm", d))), k))

    def ngrams(self, w: Tensors, x: Rows) -> Rows:
        order, embedded = self.size("ple.ngram_size"), self.embed_ngrams(x.tracer, f"{w.prefix}ids")
        keys = self.each_normed(
            w, "ple_norm_key", project(embedded, w.projection("ple_key", x.width, embedded.width))
        )
        value = project(embedded, w.projection("ple_value", self.width, embedded.width))
        gated = apply(GateStreams(self.streams), keys, self.each_normed(w, "ple_norm_query", x), value)
        sparse = w.floats("ple_conv1d.weight", x.width, self.size("ple.conv_kernel")).T
        taps = np.zeros(((len(sparse) - 1) * order + 1, x.width), np.float32)
        taps[::order] = sparse  # The convolution is dilated.
        return gated + apply(
            CausalConv1d(f"{w.prefix}ple", taps), self.each_normed(w, "ple_norm_conv", gated)
        )

    def embed_ngrams(self, tokens: Tracer, cache: str) -> Rows:
        order, name = self.size("ple.ngram_size"), "per_layer_token_embd"
        heads, rows = (order - 1) * self.size("ple.heads_per_ngram"), self.file.packed(f"{name}.weight").rows
        table = self.tensors.table(name, rows, self.size("embedding_length_per_layer_input"))
        lists = [
            self.keys.numbers(f"ple.{key}")
            for key in ("layer_multipliers", "head_offsets", "head_vocab_sizes")
        ]
        fits = 1 < order <= MAX_NGRAM and [len(each) for each in lists] == [order, heads, heads]
        inside = all(
            0 <= at < at + size <= rows for at, size in zip(*(x.tolist() for x in lists[1:]), strict=False)
        )
        self.require(fits and inside and not table.loras, "n-gram keys or adapters that do not fit its table")
        multipliers, offsets, sizes = (each.astype(np.uint64) for each in lists)
        eos = self.keys.integer("ple.eos_token_id")
        self.require(0 <= eos < self.vocabulary, f"{eos} for ple.eos_token_id")
        op = NgramEmbed(cache, table.matrix.pieces[0], multipliers, offsets, sizes, eos)
        return scale(tokens.apply(op), table.scale)

    def mtp_state(self, x: Rows) -> Rows:
        return x

    def predict_next(self, state: Rows) -> tuple[Rows, Rows]:
        w, width = self.tensors.of_layer(self.depth), self.width
        both = w.projection("nextn.eh_proj", width, 2 * width)
        of_token, of_stream = halves(both)
        token = add_bias(project(self.mtp_token(w, state.tracer), of_token), both.bias)
        streams = split(self.each_normed(w, "nextn.hnorm", state), *[width] * self.streams)
        x = self.mtp_layer(w, concat(*(project(stream, of_stream) + token for stream in streams)))
        return x, project(self.read(w, "nextn.hc_head", x, {})[0], self.output)
