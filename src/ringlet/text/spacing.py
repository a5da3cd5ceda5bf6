"""The spaces that a tokenizer strips beside special tokens, and those that it puts before plain text."""

from collections.abc import Iterable, Iterator

from ringlet.gguf import Metadata
from ringlet.text.sentencepiece import SPACE
from ringlet.text.vocabulary import Vocabulary

_ASCII_SPACES = " \t\n\v\f\r"


class Spacing:
    def __init__(self, metadata: Metadata, vocabulary: Vocabulary, prefix: str) -> None:
        keys, self._prefix = metadata.under("tokenizer.ggml."), prefix

        def listed(key: str) -> set[str]:
            ids = set(keys.numbers(key, ()))
            return {text for text, token in vocabulary.special_tokens.items() if token in ids}

        self._lstrip, self._rstrip = listed("lstrip_token_ids"), listed("rstrip_token_ids")
        self._spaces: str | None = None  # None stands for all of Unicode's.
        if not self._rstrip and "phi3" in metadata.text("general.name", "").lower().replace("phi-3", "phi3"):
            # llama.cpp has no key for this, and goes by the model's name.
            self._rstrip = vocabulary.special_tokens.keys() - {"<unk>", "<s>", "<|endoftext|>"}
            self._spaces = _ASCII_SPACES
        self._scheme = keys.text("prepend_scheme", None)  # as in the Metaspace step of tokenizer.json
        self.prefixes_every_run = self._scheme != "first"

    def apply(self, pieces: Iterable[str]) -> Iterator[str]:
        """Adjust the plain text at even positions, by the special tokens at odd positions."""
        rest, before = iter(pieces), ""
        for text in rest:
            after = next(rest, "")
            if before in self._rstrip:
                text = text.lstrip(self._spaces)
            if after in self._lstrip:
                text = text.rstrip(self._spaces)
            has_prefix = self._scheme and text.startswith((" ", SPACE))
            if text and not has_prefix and (self.prefixes_every_run or not before):
                text = self._prefix + text
            yield from (text, after) if after else (text,)
            before = after
