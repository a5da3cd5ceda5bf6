"""Loads a checkpoint's tokenizer with the tokens that its other files add, as `transformers` does."""

import json
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ringlet.convert.checkpoint import Checkpoint
from ringlet.convert.files import read_text, vocabulary_files
from ringlet.convert.older_tokenizers import from_merges, from_sentencepiece
from ringlet.errors import ModelError, RingletError

_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


def tokenizer_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return tokenizer_config.json. An older one lists no added tokens, and yields to two other files."""
    settings = checkpoint.json("tokenizer_config.json", required=False)
    if "added_tokens_decoder" in settings:
        return settings
    added = checkpoint.json("added_tokens.json", required=False)
    listed = {"added_tokens_decoder": {str(token): {"content": text} for text, token in added.items()}}
    return settings | checkpoint.json("special_tokens_map.json", required=False) | listed


def token_text(named: Any) -> Any:
    return named.get("content") if isinstance(named, dict) else named


def load_tokenizer(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the whole tokenizer in the present form of tokenizer.json."""
    try:
        tokenizer = _open(checkpoint, settings)
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        for _, entry in sorted(settings["added_tokens_decoder"].items(), key=lambda item: int(item[0])):
            if entry["content"] not in known:
                known.add(entry["content"])
                flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
                tokenizer.add_tokens([AddedToken(entry["content"], **flags)])
        special = _special_texts(settings, tokenizer)
        tokenizer.add_special_tokens([text for text in special if text not in known])
    except RingletError:
        raise
    except Exception as error:  # `tokenizers` raises no narrower class.
        raise ModelError(
            f"Cannot read {checkpoint.folder / vocabulary_files(checkpoint.files)[0]} with the tokens that "
            f"tokenizer_config.json adds ({error!r:.200}); correct them, or download them again."
        ) from None
    described: dict[str, Any] = json.loads(tokenizer.to_str())
    for added in described["added_tokens"]:
        added["special"] |= added["content"] in special
    return described


def _open(checkpoint: Checkpoint, settings: dict[str, Any]) -> Tokenizer:
    match vocabulary_files(checkpoint.files)[0]:
        case "vocab.json":
            return from_merges(checkpoint, settings)
        case "tokenizer.model":
            return from_sentencepiece(checkpoint, settings)
    return Tokenizer.from_str(read_text(checkpoint.folder / "tokenizer.json"))


def _special_texts(settings: dict[str, Any], tokenizer: Tokenizer) -> list[str]:
    """List the tokens that the settings name. A plain one that also pads, such as "!", stays plain."""
    roles = {role: token_text(settings.get(f"{role}_token")) for role in ("bos", "eos", "unk", "pad")}
    if roles["pad"] and tokenizer.model.token_to_id(roles["pad"]) is not None:
        del roles["pad"]
    more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    more = more.values() if isinstance(more, dict) else more
    return list(dict.fromkeys(filter(None, [*roles.values(), *map(token_text, more)])))
