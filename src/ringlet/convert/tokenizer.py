"""Converts a checkpoint's tokenizer, chat template and sampling defaults to GGUF keys."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ringlet.convert.checkpoint import Checkpoint
from ringlet.errors import ModelError
from ringlet.text.pre_tokenizers import PRE_TOKENIZERS
from ringlet.text.sentencepiece import SPACE
from ringlet.text.vocabulary import TokenType

_DIGIT = r"\p{N}"
_GPT2_WORDS = "the pattern built into ByteLevel"
_WORD_START = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# Maps a pre-tokenizer's patterns, exactly as tokenizer.json spells them, to its `tokenizer.ggml.pre` name.
PRE_TOKENIZER_NAMES: dict[tuple[str | None, ...], str] = {
    (_DIGIT, _GPT2_WORDS): "smollm",
    (_WORD_START + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _SPACES,): "qwen2",
    (_WORD_START + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _SPACES,): "qwen35",
    (_WORD_START + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + _SPACES,): "llama-bpe",
    **{PRE_TOKENIZERS[name].patterns: name for name in ("gpt-4o", "tekken")},
}

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' name -> GGUF's
_SAMPLING: dict[str, tuple[str, Callable[[float], np.generic]]] = {
    "temperature": ("temp", np.float32),
    "top_k": ("top_k", np.int32),
    "top_p": ("top_p", np.float32),
    "min_p": ("min_p", np.float32),
    "repetition_penalty": ("penalty_repeat", np.float32),
}


def tokenizer_keys(checkpoint: Checkpoint, size: int) -> dict[str, Any]:
    tokenizer = checkpoint.json("tokenizer.json")
    settings = checkpoint.json("tokenizer_config.json", required=False)
    is_sentencepiece = tokenizer.get("model", {}).get("byte_fallback") and "merges" in tokenizer["model"]
    own = _sentencepiece(tokenizer, size) if is_sentencepiece else _byte_level(tokenizer, size)
    ids = _special_ids(checkpoint, settings, own["tokens"])
    own |= {
        "add_bos_token": "bos" in ids and (bool(settings.get("add_bos_token")) or _prepends_bos(tokenizer)),
    } | {f"{role}_token_id": token for role, token in ids.items()}

    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    if is_sentencepiece and checkpoint.config.text("model_type") == "phi3":
        keys["general.name"] = "Phi-3"  # tells runtimes to strip spaces after special tokens
    if template := _chat_template(checkpoint, settings):
        keys["tokenizer.chat_template"] = template
    return keys


def sampling_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        f"general.sampling.{key}": dtype(checkpoint.generation.number(name))
        for name, (key, dtype) in _SAMPLING.items()
        if name in checkpoint.generation
    }


def _byte_level(tokenizer: dict[str, Any], size: int) -> dict[str, Any]:
    rule = _pre_tokenizer_name(tokenizer)
    tokens, kinds = _vocabulary(tokenizer, size)
    return {
        "model": "gpt2",
        "pre": rule,
        "tokens": tokens,
        "token_type": np.array(kinds, np.int32),
        "merges": [" ".join(pair) for pair in _merges(tokenizer)],
    }


def _sentencepiece(tokenizer: dict[str, Any], size: int) -> dict[str, Any]:
    """Return SentencePiece's keys. tokenizer.json has no scores, so they are derived from the merge order."""
    tokens, kinds = _vocabulary(tokenizer, size)
    merges, byte_tokens = _merges(tokenizer), {f"<0x{byte:02X}>" for byte in range(256)}
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    for token, text in enumerate(tokens):
        if text in byte_tokens:
            kinds[token] = TokenType.BYTE
        elif text == tokenizer["model"].get("unk_token"):
            kinds[token] = TokenType.UNKNOWN
        elif kinds[token] == TokenType.USER_DEFINED and SPACE in text:  # Gemma's space runs come from merges
            kinds[token] = TokenType.NORMAL
    steps = _steps(tokenizer.get("normalizer"), "normalizers")
    steps = steps + _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    return {
        "model": "llama",
        "tokens": tokens,
        "token_type": np.array(kinds, np.int32),
        "scores": np.array([-ranks.get(text, len(merges)) for text in tokens], np.float32),
        "add_space_prefix": any(map(_prepends_space, steps)),
    }


def _prepends_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "never" and bool(step.get("add_prefix_space", True))
    return bool(step["type"] == "Prepend")


def _merges(tokenizer: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]


def _pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    """Return the `tokenizer.ggml.pre` name. GGUF stores no patterns, so an unknown pre-tokenizer fails."""
    steps = _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    kinds = [step["type"] for step in steps]
    model = tokenizer.get("model", {}).get("type")
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    if model == "BPE" and "ByteLevel" in kinds and patterns in PRE_TOKENIZER_NAMES:
        return PRE_TOKENIZER_NAMES[patterns]
    raise ModelError(
        f"Ringlet cannot convert this tokenizer ({model}, split by {' + '.join(kinds) or 'nothing'}); "
        f"use SentencePiece BPE, or byte-level BPE under one of {', '.join(PRE_TOKENIZER_NAMES.values())}."
    )


def _patterns(step: dict[str, Any]) -> list[str | None]:
    """Return the regexes that one pre-tokenizer step splits by. None stands for any other effect."""
    match step:
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
            return [pattern]
        case {"type": "Split", "behavior": "Removed", "invert": True, "pattern": {"Regex": pattern}}:
            return [pattern]  # equivalent, since these patterns match all text
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2_WORDS] if step.get("use_regex", True) else []
    return [None]


def _steps(stage: dict[str, Any] | None, members: str) -> list[dict[str, Any]]:
    """List the steps of a tokenizer.json stage, which is absent, one step, or a list under `members`."""
    return stage.get(members, [stage]) if stage else []


def _prepends_bos(tokenizer: dict[str, Any]) -> bool:
    steps = _steps(tokenizer.get("post_processor"), "processors")
    return any("SpecialToken" in step["single"][0] for step in steps if step["type"] == "TemplateProcessing")


def _vocabulary(tokenizer: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    """Return the text and type of `size` tokens, padding the vocabulary to the embedding's row count."""
    entries = {token: (text, TokenType.NORMAL) for text, token in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens", []):
        if added["special"] and added["id"] >= size:
            continue  # such as an image placeholder in a text-only model
        text = added["content"]
        is_control = added["special"] or (text.startswith("<|") and text.endswith("|>"))
        entries[added["id"]] = text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    if max(entries) >= size:
        raise ModelError(
            f"The tokenizer has the id {max(entries)}, but vocab_size is {size}; use the model's own."
        )
    rows = [entries.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _special_ids(checkpoint: Checkpoint, settings: dict[str, Any], tokens: list[str]) -> dict[str, int]:
    """Find the ids of BOS, EOS and so on: by name in tokenizer_config.json, else by id in the configs."""

    def configured(role: str) -> list[int]:
        values = [config.get(f"{role}_token_id", []) for config in (checkpoint.generation, checkpoint.config)]
        return [int(token) for token in np.hstack(values) if 0 <= token < len(tokens)]

    ids = {}
    for role, gguf_role in _ROLES.items():
        named = settings.get(f"{role}_token")
        text = named["content"] if isinstance(named, dict) else named
        if candidates := [tokens.index(text)] if text in tokens else configured(role):
            ids[gguf_role] = candidates[0]
    # A config may list several ids that end a reply. GGUF has room for two beside EOS.
    other_ends = dict.fromkeys(token for token in configured("eos") if token != ids["eos"])
    return ids | dict(zip(("eot", "eom"), other_ends, strict=False))


def _chat_template(checkpoint: Checkpoint, settings: dict[str, Any]) -> str | None:
    if (path := checkpoint.folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    template = (checkpoint.json("chat_template.json", required=False) | settings).get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template
