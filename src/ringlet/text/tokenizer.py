"""Byte-level BPE, built from a GGUF file's metadata."""

from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import pre_tokenizers

from ringlet.errors import InputError, ModelError
from ringlet.gguf import Metadata
from ringlet.text.markers import Markers, checked
from ringlet.text.splitting import SplittingRule, splitting_rule
from ringlet.text.vocabulary import Vocabulary


class Tokenizer:
    def __init__(self, metadata: Metadata) -> None:
        own = metadata.under("tokenizer.ggml.")
        if (model := own.text("model")) != "gpt2":
            raise ModelError(
                f"The tokenizer model {model!r} is not supported. Use a model with byte-level BPE ('gpt2')."
            )
        rule = splitting_rule(own.text("pre"))
        self.vocabulary = Vocabulary(own)
        self._markers = Markers(self.vocabulary.markers)
        self._merger = _merger(self.vocabulary.tokens, own.array("merges"), rule)
        bos = self.vocabulary.named.get("bos")
        self._opening = [bos] if bos is not None and own.flag("add_bos_token", default=rule.adds_bos) else []

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt. Markers become their own tokens, and BOS leads if the model wants it."""
        return self.encode_quoted(checked(text))

    def encode_quoted(self, text: str) -> list[int]:
        """Like `encode`, for text in which `Markers.quote` has turned some markers into plain words."""
        ids: list[int] = []
        for place, piece in enumerate(self._markers.split(text)):
            ids += [self.vocabulary.markers[piece]] if place % 2 else self._merger.encode(piece).ids
        return ids if ids[:1] == self._opening else self._opening + ids

    def decode(self, ids: Sequence[int]) -> str:
        """The inverse of `encode`."""
        for token in ids:
            if not 0 <= token < len(self.vocabulary):
                raise InputError(f"There is no token {token}. Use ids from 0 to {len(self.vocabulary) - 1}.")
        if list(ids[:1]) == self._opening:
            ids = ids[1:]
        return b"".join(map(self.vocabulary.bytes_of, ids)).decode(errors="replace")


def _merger(tokens: Sequence[str], merges: Iterable[str], rule: SplittingRule) -> tokenizers.Tokenizer:
    try:
        model = tokenizers.models.BPE(
            vocab={text: token for token, text in enumerate(tokens)},
            merges=[merge.partition(" ")[::2] for merge in merges],
            ignore_merges=rule.whole_words,
        )
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ModelError(
            "The tokenizer's merges do not fit its vocabulary. Download or convert the model again."
        ) from error
    cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
    to_alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merger = tokenizers.Tokenizer(model)
    merger.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_alphabet])
    return merger
