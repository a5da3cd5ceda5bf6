"""Ollama's converter has keys of its own, and keeps a model's other parts in the same file."""

from collections.abc import Container
from typing import Any

import numpy as np

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.weights import WeightFile

OTHER_PARTS = ("v.", "mm.", "mtp.")  # the vision tower, its projector, and the MTP block


def usual_keys(file: WeightFile, listed: Container[str] = ()) -> Metadata:
    """Return the architecture's keys as llama.cpp's converter writes them. Those `listed` stay lists."""
    prefix = f"{file.architecture}."
    keys = file.metadata.under(prefix)
    if not keys.flag("ssm.v_head_reordered", True):
        raise _refusal(file, "false for ssm.v_head_reordered")
    omits = file.architecture == "gemma3" and f"{prefix}rope.freq_base" not in file.parts[0].metadata
    values = {**(_gemma3_omissions(keys) if omits else {}), **keys, **_head_counts(file, keys, listed)}
    return Metadata({prefix + key: value for key, value in values.items()}, prefix)


def _head_counts(file: WeightFile, keys: Metadata, listed: Container[str]) -> dict[str, Any]:
    """Merge Ollama's per-layer head counts, in which 0 marks a recurrent layer, into llama.cpp's keys."""
    values: dict[str, Any] = {}
    for key in "attention.head_count", "attention.head_count_kv":
        if key not in listed and isinstance(counts := keys.get(key), np.ndarray):
            if len(distinct := set(counts.tolist()) - {0}) != 1:
                raise _refusal(file, f"no one count for all its layers in {key}")
            values[key] = distinct.pop()
            if not counts.all():
                values["attention.recurrent_layers"] = counts == 0
    return values


def _gemma3_omissions(keys: Metadata) -> dict[str, Any]:
    """Return the keys that Ollama omits. Sizes trained on 128k tokens scale their global RoPE by 8."""
    return {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": keys.number("rope.global.freq_base", 1e6),
        "rope.freq_base_swa": keys.number("rope.local.freq_base", 1e4),
        "rope.scaling.factor": 8.0 if keys.integer("context_length") >= 131072 else 1.0,
    }


def _refusal(file: WeightFile, what: str) -> ModelError:
    return ModelError(f"{file.path} has {what}, which Ringlet cannot run; choose another file.")
