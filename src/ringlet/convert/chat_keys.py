"""Converts a checkpoint's chat templates and sampling defaults to GGUF keys."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from ringlet.convert.checkpoint import Checkpoint
from ringlet.convert.files import MORE_TEMPLATES, read_text
from ringlet.errors import ModelError
from ringlet.progress import note

_SAMPLING: dict[str, tuple[str, Callable[[float], np.generic]]] = {
    "temperature": ("temp", np.float32),
    "top_k": ("top_k", lambda count: np.int32(min(max(count, 0), 2**31 - 1))),
    "top_p": ("top_p", np.float32),
    "min_p": ("min_p", np.float32),
    "repetition_penalty": ("penalty_repeat", np.float32),
}
# GGUF has no key for these settings, which change replies unless they have these values.
_NEUTRAL: dict[str, object] = {
    "num_beams": 1,
    "typical_p": 1,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    **{key: [] for key in ("bad_words_ids", "sequence_bias", "stop_strings")},
}


def sampling_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = checkpoint.generation
    if dropped := [key for key, neutral in _NEUTRAL.items() if settings.get(key, neutral) != neutral]:
        note(f"GGUF cannot hold the checkpoint's {', '.join(dropped)}, so replies may differ.")
    keys = {key: dtype(settings.number(name)) for name, (key, dtype) in _SAMPLING.items() if name in settings}
    if not settings.flag("do_sample", True):
        keys["temp"] = np.float32(0)
    return {f"general.sampling.{key}": value for key, value in keys.items()}


def template_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the default template, and the others under their names, as llama.cpp spells those keys."""
    templates = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in _templates(checkpoint).items()}
    keys = {
        "tokenizer.chat_template": templates.pop("default", None),
        "tokenizer.chat_templates": [*templates],
    }
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}
    return {key: value for key, value in keys.items() if value}


def _templates(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the templates by name. Those in files of their own replace all that the configs hold."""
    paths = (PurePosixPath(name) for name in checkpoint.files)
    files = {path.stem: path for path in paths if path.match(f"{MORE_TEMPLATES}/*.jinja")}
    if "chat_template.jinja" in checkpoint.files:
        files["default"] = PurePosixPath("chat_template.jinja")
    if files:
        return {name: read_text(checkpoint.folder / path) for name, path in files.items()}
    for source in "tokenizer_config.json", "chat_template.json":
        if given := checkpoint.json(source, required=False).get("chat_template"):
            if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
                given = {str(entry.get("name")): entry.get("template") for entry in given}
            named = given if isinstance(given, dict) else {"default": given}
            if not all(isinstance(text, str) for text in named.values()):
                raise ModelError(f"In {source}, chat_template is not text; give a template, or named ones.")
            return named
    return {}
