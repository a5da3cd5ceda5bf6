"""Converts a checkpoint's tokenizer to GGUF keys."""

from typing import Any

import numpy as np

from ringlet.convert.added_tokens import load_tokenizer, token_text, tokenizer_settings
from ringlet.convert.checkpoint import Checkpoint
from ringlet.convert.encoder_tokenizers import enclosing_keys, unigram, wordpiece
from ringlet.errors import ModelError
from ringlet.progress import note
from ringlet.text.pre_tokenizers import NORMAL_FORMS, PRE_TOKENIZERS
from ringlet.text.sentencepiece import SPACE
from ringlet.text.vocabulary import TokenType

_DIGIT = r"\p{N}"
(_GPT2_WORDS,) = PRE_TOKENIZERS["gpt-2"].patterns  # ByteLevel has this pattern built in.
_WORD_START = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# Maps a pre-tokenizer's patterns, exactly as tokenizer.json spells them, to its `tokenizer.ggml.pre` name.
PRE_TOKENIZER_NAMES: dict[tuple[str | None, ...], str] = {
    (_WORD_START + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _SPACES,): "qwen2",
    (_WORD_START + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _SPACES,): "qwen35",
    (_WORD_START + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + _SPACES,): "llama-bpe",
    **{
        PRE_TOKENIZERS[name].patterns: name
        for name in ("gpt-2", "smollm", "gpt-4o", "tekken", "qwen2", "qwen35", "deepseek-v3")
    },
}

_OTHER_MODELS = {"WordPiece": wordpiece, "Unigram": unigram}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' name -> GGUF's
# llama.cpp's parser must see these special tokens in a reply.
_GEMMA4_TAGS = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'}


def tokenizer_keys(
    checkpoint: Checkpoint, size: int, template: str, *, pools: bool = False
) -> dict[str, Any]:
    """Return the keys. A model that `pools` also takes the token that ends a text."""
    settings = tokenizer_settings(checkpoint)
    tokenizer = load_tokenizer(checkpoint, settings)
    is_sentencepiece = tokenizer["model"].get("byte_fallback") and "merges" in tokenizer["model"]
    describe = _sentencepiece if is_sentencepiece else _byte_level
    describe = _OTHER_MODELS.get(tokenizer["model"]["type"], describe)
    own = describe(tokenizer, *_vocabulary(tokenizer, size, template)) | _stripping(tokenizer, size)
    own |= _special_ids(checkpoint, settings, own["tokens"]) | own
    if suppressed := [
        token for token in checkpoint.generation.array("suppress_tokens", []) if token in range(size)
    ]:
        own["suppress_tokens"] = np.array(suppressed, np.int32)
    leading = _leading_ids(tokenizer)
    own |= {"add_bos_token": bool(leading)} | ({"bos_token_id": leading[0]} if leading else {})
    if pools:
        own |= enclosing_keys(tokenizer) | {
            "token_type_count": checkpoint.config.integer("type_vocab_size", 1)
        }

    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    if is_sentencepiece and checkpoint.config.text("model_type").startswith("gemma4"):
        merges = [" ".join(pair) for pair in tokenizer["model"]["merges"]]
        keys |= {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": merges}
        own["token_type"][[text in _GEMMA4_TAGS for text in own["tokens"]]] = TokenType.USER_DEFINED
    if is_sentencepiece and checkpoint.config.text("model_type") == "phi3":
        keys["general.name"] = "Phi-3"  # tells llama.cpp to strip spaces after special tokens
    return keys


def _byte_level(tokenizer: dict[str, Any], tokens: list[str], kinds: list[TokenType]) -> dict[str, Any]:
    name, whole_words = _pre_tokenizer_name(tokenizer), tokenizer["model"]["ignore_merges"]
    forms = [step["type"] for step in _steps(tokenizer["normalizer"], "normalizers")] or ["none"]
    if len(forms) > 1 or forms[0] not in NORMAL_FORMS:
        raise ModelError(
            f"Ringlet cannot convert the normalizer {' + '.join(forms)}; use a model with NFC or none."
        )
    return {
        "model": "gpt2",
        "pre": name,
        "tokens": tokens,
        "token_type": np.array(kinds, np.int32),
        "merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "normalizer.form": forms[0],
        "ignore_merges": whole_words,
    }


def _sentencepiece(tokenizer: dict[str, Any], tokens: list[str], kinds: list[TokenType]) -> dict[str, Any]:
    """Return SentencePiece's keys. tokenizer.json has no scores, so they are derived from the merge order."""
    merges, byte_tokens = tokenizer["model"]["merges"], {f"<0x{byte:02X}>" for byte in range(256)}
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
    schemes = [step["prepend_scheme"] for step in steps if step["type"] == "Metaspace"]
    prepends = any(step["type"] == "Prepend" for step in steps)
    return {
        "model": "llama",
        "tokens": tokens,
        "token_type": np.array(kinds, np.int32),
        "scores": np.array([-ranks.get(text, len(merges)) for text in tokens], np.float32),
        "add_space_prefix": prepends or any(scheme != "never" for scheme in schemes),
        **({"prepend_scheme": schemes[0]} if schemes and not prepends else {}),
    }


def _stripping(tokenizer: dict[str, Any], size: int) -> dict[str, Any]:
    """List the added tokens that swallow the spaces on each side of them."""
    added = [token for token in tokenizer["added_tokens"] if token["id"] < size]
    if words := [token["content"] for token in added if token["single_word"]]:
        note(f"GGUF cannot hold single_word, so {words[0]!r} is also found inside words.")
    ids = {side: [token["id"] for token in added if token[side]] for side in ("lstrip", "rstrip")}
    return {f"{side}_token_ids": np.array(ids[side], np.int32) for side in ids if ids[side]}


def _pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    """Return the `tokenizer.ggml.pre` name. GGUF stores no patterns, so an unknown pre-tokenizer fails."""
    steps = _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    kinds = [step["type"] for step in steps]
    model = tokenizer.get("model", {}).get("type")
    found = (pattern for step in steps for pattern in _patterns(step))
    patterns = tuple(
        x and x.replace("\r", r"\r").replace("\n", r"\n") for x in found
    )  # as DeepSeek's has them
    if model == "BPE" and "ByteLevel" in kinds and patterns in PRE_TOKENIZER_NAMES:
        return PRE_TOKENIZER_NAMES[patterns]
    known = ", ".join(dict.fromkeys(PRE_TOKENIZER_NAMES.values()))
    raise ModelError(
        f"Ringlet cannot convert this tokenizer ({model}, split by {' + '.join(kinds) or 'nothing'}); "
        f"use SentencePiece BPE, or byte-level BPE under one of {known}."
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


def _leading_ids(tokenizer: dict[str, Any]) -> list[int]:
    """Return the ids that the post-processor puts before a text. `transformers` heeds no other setting."""
    for step in _steps(tokenizer["post_processor"], "processors"):
        if step["type"] == "TemplateProcessing" and "SpecialToken" in (first := step["single"][0]):
            return list(step["special_tokens"][first["SpecialToken"]["id"]]["ids"])
    return []


def _vocabulary(tokenizer: dict[str, Any], size: int, template: str) -> tuple[list[str], list[TokenType]]:
    """Return the text and type of `size` tokens, padding the vocabulary to the embedding's row count."""
    kind, listed = tokenizer["model"]["type"], tokenizer["model"]["vocab"]
    if kind not in ("BPE", *_OTHER_MODELS):
        raise ModelError(f"Ringlet cannot convert a {kind} tokenizer; use BPE, WordPiece or Unigram.")
    ids = {text: token for token, (text, _) in enumerate(listed)} if kind == "Unigram" else listed
    entries = {token: (text, TokenType.NORMAL) for text, token in ids.items()}
    for added in tokenizer.get("added_tokens", []):
        if added["special"] and added["id"] >= size:
            continue  # such as an image placeholder in a text-only model
        text = added["content"]
        # A marker of the template's turns is a control token in any case, so that no message can forge it.
        is_control = added["special"] or (text.startswith("<|") and text.endswith("|>") and text in template)
        entries[added["id"]] = text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    if max(entries, default=0) >= size:
        raise ModelError(
            f"The tokenizer has the id {max(entries)}, but vocab_size is {size}; use the model's own."
        )
    rows = [entries.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _special_ids(checkpoint: Checkpoint, settings: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    """Find the ids of BOS, EOS and so on: by name in tokenizer_config.json, else by id in the configs."""

    def configured(role: str) -> list[int]:
        values = [config.get(f"{role}_token_id", []) for config in (checkpoint.generation, checkpoint.config)]
        listed = [token for value in values for token in (value if isinstance(value, list) else [value])]
        if not all(isinstance(token, int) for token in listed):
            raise ModelError(f"The checkpoint's {role}_token_id is not an id or a list of ids; correct it.")
        return [token for token in listed if 0 <= token < len(tokens)]

    ids = {}
    for role, gguf_role in _ROLES.items():
        text = token_text(settings.get(f"{role}_token"))
        if candidates := [tokens.index(text)] if text in tokens else configured(role):
            ids[gguf_role] = candidates[0]
    # A config may list several ids that end a reply. llama.cpp reads two beside EOS, and Ollama a list.
    other_ends = [token for token in dict.fromkeys(configured("eos")) if token != ids["eos"]]
    ids |= dict(zip(("eot", "eom"), other_ends, strict=False))
    listed = {"eos_token_ids": np.array([ids["eos"], *other_ends], np.int32)} if other_ends[2:] else {}
    return {f"{role}_token_id": token for role, token in ids.items()} | listed
