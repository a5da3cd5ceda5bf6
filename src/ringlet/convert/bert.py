"""Converts the BERT family: BERT, RoBERTa and XLM-R, Nomic's BERT, and ModernBERT."""

from dataclasses import replace
from typing import Any

import numpy as np

from ringlet.convert.recipe import Decoder, Recipe, Source, linear, require, size, sliding_layers
from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.models import Pooling

_SKIPPED = "*.position_ids", "*.token_type_ids", "model.pooler.*", "cls.*", "lm_head.*", "head.*", "decoder.*"
# Nomic's own code has GPT-2's names for these sizes.
_NOMIC_KEYS = {
    **{"n_embd": "hidden_size", "n_inner": "intermediate_size", "n_head": "num_attention_heads"},
    **{"n_layer": "num_hidden_layers", "max_trained_positions": "max_position_embeddings"},
    **{"layer_norm_epsilon": "layer_norm_eps", "rotary_emb_base": "rope_parameters.rope_theta"},
}


class Encoder(Decoder):
    eps_key = "layer_norm_eps"

    @property
    def reranks(self) -> bool:
        if not any(str(x).endswith("SequenceClassification") for x in self.config.array("architectures", [])):
            return False
        if (labels := len(self.config.under("id2label.")) or self.config.integer("num_labels", 2)) != 1:
            raise ModelError(f"This classifier has {labels} labels; use a reranker, which has one.")
        return True

    def keys(self) -> dict[str, Any]:
        own = {"attention.layer_norm_epsilon": self.config.number(self.eps_key), "attention.causal": False}
        return self.sizes() | own | ({"pooling_type": int(Pooling.RANK)} if self.reranks else {})

    def layer_norm(self, name: str, origin: str, biased: bool = True) -> dict[str, Source]:
        parts = ("weight", "bias") if biased else ("weight",)
        return {f"{name}.{part}": Source(f"{origin}.{part}", (self.width,)) for part in parts}

    def table(self, name: str, origin: str, rows: int) -> dict[str, Source]:
        source = Source(f"model.embeddings.{origin}.weight", (rows, self.width))
        return {f"{name}.weight": replace(source, keep_f32=name != "token_embd")}

    def bert_tables(self) -> dict[str, Source]:
        types = self.table("token_types", "token_type_embeddings", size(self.config, "type_vocab_size"))
        return self.table("token_embd", "word_embeddings", self.vocabulary) | types

    def stack(self, layer: dict[str, Source], prefix: str) -> dict[str, Source]:
        return {
            f"blk.{index}.{name}": source.under(f"{prefix}.{index}.")
            for index in range(self.layers)
            for name, source in layer.items()
        }

    def classifier(self, dense: str, output: str, biased: bool = True) -> dict[str, Source]:
        head = linear("cls", dense, self.width, self.width, biased)
        head |= linear("cls.output", output, 1, self.width, True)
        return {name: replace(source, keep_f32=True) for name, source in head.items() if self.reranks}


def bert(config: Metadata) -> Recipe:
    return _bert(Encoder(config, "gelu"), 0, "model.pooler.dense", "classifier")


def roberta(config: Metadata) -> Recipe:
    """RoBERTa counts positions from one past the padding's id, and GGUF from 0."""
    first_position = config.integer("pad_token_id", 1) + 1
    return _bert(Encoder(config, "gelu"), first_position, "classifier.dense", "classifier.out_proj")


def _bert(model: Encoder, first_position: int, *head: str) -> Recipe:
    require(model.config, "bert", position_embedding_type="absolute", is_decoder=False)
    width, stored = model.width, size(model.config, "max_position_embeddings")
    layer = (
        linear("attn_q", "attention.self.query", width, width, True)
        | linear("attn_k", "attention.self.key", width, width, True)
        | linear("attn_v", "attention.self.value", width, width, True)
        | linear("attn_output", "attention.output.dense", width, width, True)
        | model.layer_norm("attn_output_norm", "attention.output.LayerNorm")
        | linear("ffn_up", "intermediate.dense", model.ffn, width, True)
        | linear("ffn_down", "output.dense", width, model.ffn, True)
        | model.layer_norm("layer_output_norm", "output.LayerNorm")
    )
    positions = Source(
        "model.embeddings.position_embeddings.weight", (stored - first_position, width),
        lambda table: table[first_position:], keep_f32=True, stored_shape=(stored, width),
    )  # fmt: skip
    sources = model.bert_tables() | {"position_embd.weight": positions}
    sources |= model.layer_norm("token_embd_norm", "model.embeddings.LayerNorm")
    sources |= model.stack(layer, "model.encoder.layer") | model.classifier(head[0], head[1])
    return Recipe("bert", model.keys() | {"context_length": positions.shape[0]}, sources, skipped=_SKIPPED)


def nomic(config: Metadata) -> Recipe:
    plain = {"activation_function": "swiglu", "rotary_emb_fraction": 1, "rotary_emb_interleaved": False}
    absent = "prenorm", "causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "moe_every_n_layers"
    require(config, "nomic-bert", **plain, **dict.fromkeys(absent, False))
    model = Encoder(Metadata({**config, **{y: config[x] for x, y in _NOMIC_KEYS.items() if x in config}}))
    model.rope_type("default", "dynamic")
    layer = (
        linear("attn_qkv", "attn.Wqkv", 3 * model.width, model.width)
        | linear("attn_output", "attn.out_proj", model.width, model.width)
        | model.layer_norm("attn_output_norm", "norm1")
        | linear("ffn_up", "mlp.fc11", model.ffn, model.width)
        | linear("ffn_gate", "mlp.fc12", model.ffn, model.width)
        | linear("ffn_down", "mlp.fc2", model.width, model.ffn)
        | model.layer_norm("layer_output_norm", "norm2")
    )
    sources = model.bert_tables() | model.layer_norm("token_embd_norm", "model.emb_ln")
    sources |= model.stack(layer, "model.encoder.layers") | model.classifier(
        "model.pooler.dense", "classifier"
    )
    return Recipe("nomic-bert", model.keys() | {"rope.freq_base": model.rope_base}, sources, skipped=_SKIPPED)


def modern(config: Metadata) -> Recipe:
    absent = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False)
    require(config, "modern-bert", **absent, classifier_activation="gelu")
    activation = "silu" if config.text("hidden_activation") == "silu" else "gelu"
    model, period = Encoder(config, activation), size(config, "global_attn_every_n_layers", 3)
    model.eps_key = "norm_eps"
    model.rope_type("default")
    sliding = sliding_layers(model, regular := [index % period > 0 for index in range(model.layers)])
    local_base = model.rope.number("sliding_attention.rope_theta", config.number("local_rope_theta", 1e4))
    keys = model.keys() | {
        "hidden_activation": activation,
        "attention.sliding_window": size(config, "local_attention"),
        "attention.sliding_window_pattern": period if sliding == regular else np.array(sliding),
        "rope.freq_base": config.number("global_rope_theta", model.rope_base),
        "rope.freq_base_swa": local_base,
    }
    layer = (
        model.layer_norm("attn_norm", "attn_norm", biased=False)
        | linear("attn_qkv", "attn.Wqkv", 3 * model.width, model.width)
        | linear("attn_output", "attn.Wo", model.width, model.width)
        | model.layer_norm("ffn_norm", "mlp_norm", biased=False)
        | linear("ffn_up", "mlp.Wi", 2 * model.ffn, model.width)
        | linear("ffn_down", "mlp.Wo", model.width, model.ffn)
    )
    sources = model.table("token_embd", "tok_embeddings", model.vocabulary) | model.stack(
        layer, "model.layers"
    )
    del sources["blk.0.attn_norm.weight"]
    sources |= model.layer_norm("token_embd_norm", "model.embeddings.norm", biased=False)
    sources |= model.layer_norm("output_norm", "model.final_norm", biased=False)
    if model.reranks:
        takes_mean = config.text("classifier_pooling", "cls") == "mean"
        keys["classifier.pooling_type"] = int(Pooling.MEAN if takes_mean else Pooling.FIRST)
        sources |= model.classifier("head.dense", "classifier", biased=False)
        sources |= model.layer_norm("cls.norm", "head.norm", biased=False)
    return Recipe("modern-bert", keys, sources, skipped=_SKIPPED)
