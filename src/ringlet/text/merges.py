"""BPE by a GGUF file's tokens and merges, through `tokenizers`."""

import marshal
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import tokenizers

from ringlet.disk_cache import cache_folder, digest, read_entry, write_entry
from ringlet.errors import ModelError
from ringlet.gguf import Metadata

MAX_SHORT_CHARS = 4096  # in all texts so far; past them, the whole model is built
MAX_SHORT_WORD = 128  # characters; a word's substrings grow as the square of its length
MIN_REMEMBERED_MERGES = 10_000  # Fewer take less time to check than to look up.


class Bpe:
    """A large vocabulary takes a second to build. So the first short texts each get a model of their own,
    with only the tokens that occur in them and the merges that make those. No other merge could apply."""

    def __init__(self, keys: Metadata, *, whole_words: bool = False, byte_tokens: bool = False) -> None:
        """With `byte_tokens`, characters that have no token fall back on byte tokens."""
        tokens, self._merges = keys.texts("tokens"), keys.texts("merges")
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        self._whole_words, self._byte_tokens = whole_words, byte_tokens
        self._short_chars = 0
        self.normalizer: Any = None
        self.pre_tokenizer: Any = None
        self._check(tokens)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        self._short_chars += sum(map(len, texts))
        is_short = self._short_chars <= MAX_SHORT_CHARS
        words = {word for text in texts for word in self._words(text)} if is_short else set()
        if is_short and all(len(word) <= MAX_SHORT_WORD for word in words):
            model = self._model_for(words)
        else:
            model = self._whole
        return [encoding.ids for encoding in model.encode_batch_fast(texts)]  # `encode` would keep offsets.

    @cached_property
    def _whole(self) -> tokenizers.Tokenizer:
        self._short_chars = MAX_SHORT_CHARS + 1
        return self._build(self._ids, self._merges)

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return dict(zip(self._merges, range(len(self._merges)), strict=True))

    def _words(self, text: str) -> list[str]:
        text = self.normalizer.normalize_str(text) if self.normalizer else text
        if not self.pre_tokenizer:
            return [text]
        return [word for word, _ in self.pre_tokenizer.pre_tokenize_str(text)]

    def _model_for(self, words: set[str]) -> tokenizers.Tokenizer:
        spellings = [[symbol for character in word for symbol in self._symbols(character)] for word in words]
        runs = {"".join(x[i:j]) for x in spellings for j in range(len(x) + 1) for i in range(j)}
        ids = {text: self._ids[text] for text in runs | words if text in self._ids}
        cuts = (f"{text[:at]} {text[at:]}" for text in ids for at in range(1, len(text)))
        merges = (cut for cut in cuts if cut in self._ranks and all(half in ids for half in _halves(cut)))
        return self._build(ids, sorted(merges, key=self._ranks.__getitem__))

    def _symbols(self, character: str) -> list[str]:
        """Return the tokens from which merging starts. `tokenizers` drops a character that has none."""
        if character in self._ids:
            return [character]
        return [f"<0x{byte:02X}>" for byte in character.encode()] if self._byte_tokens else []

    def _build(self, ids: dict[str, int], merges: Iterable[str]) -> tokenizers.Tokenizer:
        options = {"ignore_merges": self._whole_words, "byte_fallback": self._byte_tokens}
        built = tokenizers.Tokenizer(tokenizers.models.BPE(ids, list(map(_halves, merges)), **options))
        built.normalizer, built.pre_tokenizer = self.normalizer, self.pre_tokenizer
        return built

    def _check(self, tokens: list[str]) -> None:
        """Refuse a bad merge, at which `tokenizers` would panic. A vocabulary that passes is remembered."""
        ids, passed = self._ids, None
        if len(self._merges) >= MIN_REMEMBERED_MERGES:
            listed = marshal.dumps((tokens, self._merges), 2)  # This version has one form for a value.
            if read_entry(passed := cache_folder() / "vocabularies" / digest(listed)) is not None:
                return
        if not all(a in ids and b in ids and a + b in ids for a, b in map(_halves, self._merges)):
            raise ModelError(
                "The tokenizer's merges do not fit its vocabulary. Download or convert the model again."
            )
        if passed:
            with suppress(OSError):  # Compiled kernels share the folder, and say if it cannot be written.
                write_entry(passed, b"")


def _halves(merge: str) -> tuple[str, str]:
    return merge.partition(" ")[::2]
