"""Builds a `tokenizers` BPE model from a GGUF file's tokens and merges."""

import tokenizers

from ringlet.errors import ModelError
from ringlet.gguf import Metadata


def load_bpe(keys: Metadata, *, whole_words: bool = False, byte_tokens: bool = False) -> tokenizers.Tokenizer:
    """Build the BPE. With `byte_tokens`, characters that have no token fall back on byte tokens."""
    ids = {text: token for token, text in enumerate(keys.texts("tokens"))}
    pairs = [merge.partition(" ")[::2] for merge in keys.texts("merges")]
    # `tokenizers` panics on a bad merge, which prints to stderr and raises no ordinary Exception.
    if not all(left in ids and right in ids and left + right in ids for left, right in pairs):
        raise ModelError(
            "The tokenizer's merges do not fit its vocabulary. Download or convert the model again."
        )
    model = tokenizers.models.BPE(ids, pairs, ignore_merges=whole_words, byte_fallback=byte_tokens)
    return tokenizers.Tokenizer(model)
