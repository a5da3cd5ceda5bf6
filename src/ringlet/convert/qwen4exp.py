"""Converts Qwen3.8-Flash-Next: Qwen3.5's mixture, with hyper-connections, an indexer and an n-gram table."""

import math
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np

from ringlet.convert import qwen35
from ringlet.convert.moe import SharedExpertDecoder
from ringlet.convert.recipe import Recipe, Source, linear, plus_one, size
from ringlet.errors import ModelError
from ringlet.gguf import Metadata

HASH_KEYS = {
    "ple.layer_multipliers": "layer_multipliers",
    "ple.head_offsets": "ngram_heads_offsets",
    "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
}
SIZES = {
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
}


def recipe(config: Metadata) -> Recipe:
    if config.get("output_gate_type") != "sigmoid":
        raise ModelError("GGUF's qwen4exp gates by a sigmoid; use a model with that output_gate_type.")
    model, delta = Qwen4Exp(config), qwen35.DeltaNet.of(config)
    keys = qwen35.hyperparameters(model, delta) | {key: size(config, name) for key, name in SIZES.items()}
    attends = [(index + 1) % keys["full_attention_interval"] == 0 for index in range(model.layers)]
    ratios = np.array(attends, np.int32) * size(config, "indexer_compress_ratio")
    attention = qwen35.attention(model) | model.indexer()
    rest = model.connection("hc_attn", "attn_hyper_connection") | model.connection(
        "hc_ffn", "mlp_hyper_connection"
    )
    rest |= model.feed_forward()
    sources = model.sources([rest | (attention if flag else delta.sources(model.width)) for flag in attends])
    del sources["output_norm.weight"]
    sources |= model.connection("output_hc", "model.hyper_connection_mixer", inject=False)
    whole = Recipe(
        "qwen4exp", keys | {"attention.compress_ratios": ratios}, sources,
        skipped=("model.visual.*", "mtp.*"), mtp_block=model.mtp_block(rest | attention),
        mtp_keys={"attention.compress_ratios": np.append(ratios, ratios.max())},
    )  # fmt: skip
    return model.with_ngrams(whole) if config.array("ple_layer_ids", []) else whole


class Qwen4Exp(SharedExpertDecoder):
    def __init__(self, config: Metadata) -> None:
        super().__init__(config)
        self.streams = size(config, "hc_count")
        self.wide = self.streams * self.width

    def connection(self, name: str, module: str, *, inject: bool = True) -> dict[str, Source]:
        rank = size(self.config, "hc_lowrank")
        sources = {f"{name}_norm.weight": Source(f"{module}.hc_norm.weight", (self.wide,), plus_one)}
        sources |= linear(f"{name}_down", f"{module}.input_mix_weight_down", rank, self.wide)
        sources |= linear(f"{name}_up", f"{module}.input_mix_weight_up", self.wide, rank)
        gates = linear(f"{name}_inject", f"{module}.block_inject_weight", self.streams, self.wide)
        return sources | (gates if inject else {})

    def indexer(self) -> dict[str, Source]:
        d, module = size(self.config, "indexer_head_dim"), "self_attn.indexer"
        rows = size(self.config, "indexer_n_heads") * d
        both = Source(
            f"{module}.index_qk_proj.weight", (rows, self.width), stored_shape=(rows + d, self.width)
        )
        return {
            "indexer.q_proj.weight": replace(both, transform=lambda w: w[:rows]),
            "indexer.k_proj.weight": replace(both, shape=(d, self.width), transform=lambda w: w[rows:]),
            **{
                f"indexer.{x}_norm.weight": Source(f"{module}.{x}_layernorm.weight", (d,), plus_one)
                for x in "qk"
            },
        }

    def mtp_block(self, layer: dict[str, Source]) -> dict[str, Source]:
        sources = {name: source.under("layers.0.") for name, source in layer.items()} | {
            "nextn.eh_proj.weight": Source("fc.weight", (self.width, 2 * self.width)),
            "nextn.enorm.weight": Source("pre_fc_norm_embedding.weight", (self.width,), plus_one),
            "nextn.hnorm.weight": Source("pre_fc_norm_hidden.weight", (self.wide,), plus_one),
        }
        sources |= self.connection("nextn.hc_head", "hyper_connection_mixer", inject=False)
        return {f"blk.{self.layers}.{name}": source.under("mtp.") for name, source in sources.items()}

    def with_ngrams(self, whole: Recipe) -> Recipe:
        config = self.config
        if len(numbers := config.array("ple_layer_ids")) != 1 or numbers[0] not in range(1, self.layers + 1):
            raise ModelError(
                "GGUF holds the n-gram table of one layer; use a model with one in ple_layer_ids."
            )
        index, order, each = numbers[0] - 1, size(config, "ngram_size"), size(config, "heads_per_ngram")
        width, heads = size(config, "ple_embed_dim", self.width), (order - 1) * each
        if not 0 < heads <= min(width, 1024):
            raise ModelError(f"In config.json, the n-grams have {heads} heads; restore the model's own.")
        taps, module = size(config, "ple_conv_kernel_size"), f"model.layers.{index}.ple."
        own = linear("ple_key", "key_proj", self.wide, width) | linear(
            "ple_value", "value_proj", self.width, width
        )
        own["ple_conv1d.weight"] = Source("conv1d.weight", (self.wide, taps), keep_f32=True)
        for part in "key", "query", "conv":
            own[f"ple_norm_{part}.weight"] = Source(f"norm_{part}.weight", (self.wide,), plus_one)
        sources = {f"blk.{index}.{name}": source.under(module) for name, source in own.items()}
        table = f"{module}ple_embedding.ngram_embedding"
        sources |= linear("per_layer_token_embd", table, self.table_rows(heads), width // heads)
        ends = config.get("eos_token_id")
        keys: dict[str, Any] = {
            "ple.layers": np.array([index], np.int32),
            "ple.ngram_size": order,
            "ple.heads_per_ngram": each,
            "ple.conv_kernel": taps,
            "ple.eos_token_id": ends[0]
            if ends and isinstance(ends, list)
            else config.integer("eos_token_id"),
            "embedding_length_per_layer_input": width // heads,
        }
        stored = {key: f"{module}ple_embedding.{name}" for key, name in HASH_KEYS.items()}
        return replace(
            whole,
            hyperparameters=whole.hyperparameters | keys,
            sources=whole.sources | sources,
            stored_keys=stored,
        )

    def table_rows(self, heads: int) -> int:
        """Each head has a prime number of rows, and the table is padded."""
        numbers = count(max(size(self.config, "ngram_vocab_size_base"), 2))
        primes = (n for n in numbers if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
        multiple = size(self.config, "make_ngram_vocab_size_divisible_by")
        return -(-sum(islice(primes, heads)) // multiple) * multiple
