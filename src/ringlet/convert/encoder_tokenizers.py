"""Converts the tokenizers of encoders, WordPiece and Unigram, to the keys under `tokenizer.ggml.`."""

import json
from base64 import b64decode
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ringlet.errors import ModelError
from ringlet.text.sentencepiece import SPACE
from ringlet.text.vocabulary import TokenType

Keys = dict[str, Any]


def wordpiece(tokenizer: Keys, tokens: list[str], kinds: list[TokenType]) -> Keys:
    """GGUF marks the pieces that start a word, and tokenizer.json those that do not."""
    normalizer, model = tokenizer["normalizer"] or {}, tokenizer["model"]
    if normalizer.get("type") != "BertNormalizer" or model["continuing_subword_prefix"] != "##":
        raise ModelError("Ringlet cannot convert this WordPiece tokenizer; use a model with BERT's own.")
    lower, strips = normalizer["lowercase"], normalizer["strip_accents"]
    marked = [
        text if kind != TokenType.NORMAL else text[2:] if text.startswith("##") else SPACE + text
        for text, kind in zip(tokens, kinds, strict=True)
    ]
    return {
        "model": "bert",
        "tokens": marked,
        "token_type": np.array(kinds, np.int32),
        "unknown_token_id": model["vocab"][model["unk_token"]],
        "normalizer.lowercase": lower,
        "normalizer.strip_accents": lower if strips is None else strips,
    }


def unigram(tokenizer: Keys, tokens: list[str], kinds: list[TokenType]) -> Keys:
    model, normalizer, splitter = (
        tokenizer["model"],
        tokenizer["normalizer"],
        tokenizer["pre_tokenizer"] or {},
    )
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    steps = {step.get("type"): step for step in [*steps, *splitter.get("pretokenizers", [splitter])]}
    known = {"Precompiled", "Replace", "Strip", "WhitespaceSplit", "Metaspace"}
    if model["byte_fallback"] or model["unk_id"] is None or "Metaspace" not in steps or steps.keys() - known:
        raise ModelError("Ringlet cannot convert this Unigram tokenizer; use a model with XLM-R's.")
    kinds[model["unk_id"]] = TokenType.UNKNOWN
    scores = np.zeros(len(tokens), np.float32)
    scores[: len(model["vocab"])] = [score for _, score in model["vocab"]]
    charsmap = b64decode(steps.get("Precompiled", {}).get("precompiled_charsmap") or "")
    return {
        "model": "t5",
        "tokens": tokens,
        "token_type": np.array(kinds, np.int32),
        "scores": scores,
        "unknown_token_id": model["unk_id"],
        "add_space_prefix": steps["Metaspace"]["prepend_scheme"] != "never",
        "remove_extra_whitespaces": bool(steps.keys() & {"Replace", "WhitespaceSplit"}),
    } | ({"precompiled_charsmap": np.frombuffer(charsmap, np.uint8)} if charsmap else {})


def enclosing_keys(tokenizer: Keys) -> Keys:
    """Return the keys for the tokens that go before and after a text, such as [CLS] and [SEP]."""
    whole = Tokenizer.from_str(json.dumps(tokenizer | {"padding": None, "truncation": None}))
    encoding = whole.encode("a")
    keys: Keys = {}
    for role, end in ("bos", 0), ("eos", -1):
        keys[f"add_{role}_token"] = is_added = bool(encoding.special_tokens_mask[end])
        keys |= {f"{role}_token_id": encoding.ids[end]} if is_added else {}
    return keys | ({"seperator_token_id": keys["eos_token_id"]} if keys["add_eos_token"] else {})
