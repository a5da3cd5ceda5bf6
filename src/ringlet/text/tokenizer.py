"""The tokenizer of a GGUF file. It handles special tokens and BOS, and passes plain text to a `TextModel`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from ringlet.errors import InputError, ModelError
from ringlet.gguf import Metadata
from ringlet.text.byte_level import ByteLevel
from ringlet.text.gemma_bpe import GemmaBpe
from ringlet.text.merges import MAX_SHORT_CHARS
from ringlet.text.pre_tokenizers import pre_tokenizer_name
from ringlet.text.sentencepiece import SentencePiece
from ringlet.text.spacing import Spacing
from ringlet.text.special_tokens import SpecialTokens, checked
from ringlet.text.token_limit import MAX_WORD_CHARS, TokenLimit
from ringlet.text.unigram import Unigram
from ringlet.text.vocabulary import Vocabulary
from ringlet.text.wordpiece import WordPiece


class TextModel(Protocol):
    name: str
    vocabulary: Vocabulary
    adds_bos: bool  # unless the file says otherwise
    adds_eos: bool
    prefix: bytes  # prepended to each run of plain text

    def encode(self, text: str) -> list[int]:
        """Encode non-empty plain text, without looking for special tokens."""

    def boundary(self, text: str, start: int, end: int) -> int:
        """Return the first index from `start` where splitting the text changes no id, or else `end`."""


# Keyed by `tokenizer.ggml.model`. Each is built from the keys under `tokenizer.ggml.`.
MODELS: dict[str, Callable[[Metadata], TextModel]] = {
    "gpt2": ByteLevel,
    "llama": SentencePiece,
    "gemma4": GemmaBpe,
    "bert": WordPiece,
    "t5": Unigram,
}

_CHUNK = 1 << 16  # characters encoded at once under a limit: `tokenizers` takes 700 bytes a word
_MAX_CACHED, _ENTRY_SIZE = 2_000_000, 30  # in characters; some 25 MB


class Tokenizer:
    def __init__(self, metadata: Metadata) -> None:
        own = metadata.under("tokenizer.ggml.")
        if (name := own.text("model")) not in MODELS:
            raise ModelError(
                f"The tokenizer model {name[:80]!r} is not supported. "
                f"Use a model with one of: {', '.join(MODELS)}."
            )
        if name == "gpt2":
            own = Metadata(
                {**metadata, "tokenizer.ggml.pre": pre_tokenizer_name(metadata)}, "tokenizer.ggml."
            )
        self._model, self.metadata = MODELS[name](own), metadata
        self.vocabulary = vocabulary = self._model.vocabulary
        self._special_tokens = SpecialTokens(vocabulary.special_tokens)
        self._tags = SpecialTokens(
            text for text, token in vocabulary.special_tokens.items() if not vocabulary.is_control(token)
        )
        self._cache, self._cache_size = dict[str, list[int]](), 0
        self._spacing = Spacing(metadata, vocabulary, self._model.prefix.decode())

        def added(role: str, default: bool) -> list[int]:
            wanted = own.flag(f"add_{role}_token", default) and role in vocabulary.special_ids
            return [vocabulary.special_ids[role]] if wanted else []

        if name == "gemma4":  # Its early files say that it takes no BOS, without which its text is poor.
            own = Metadata({**metadata, "tokenizer.ggml.add_bos_token": True}, "tokenizer.ggml.")
        self.bos_ids, self.eos_ids = added("bos", self._model.adds_bos), added("eos", self._model.adds_eos)

    def __str__(self) -> str:
        return f"{self._model.name}, {len(self.vocabulary):,} tokens"

    def warm_up(self) -> None:
        """Encode a long text, so that no request waits for a BPE to build its whole model."""
        self._model.encode("a " * MAX_SHORT_CHARS)

    def encode(self, text: str, limit: TokenLimit | None = None) -> list[int]:
        """Encode a prompt, parsing special tokens and prepending BOS if the model uses one."""
        return self.encode_escaped(checked(text), limit)

    def encode_escaped(
        self, text: str, limit: TokenLimit | None = None, *, add_bos: bool = True
    ) -> list[int]:
        """Encode a prompt in which `SpecialTokens.escape` has escaped some special tokens."""
        ids = self._encode_split(self._special_tokens.split(text), limit)
        return ids if ids[:1] == self.bos_ids or not add_bos else self.bos_ids + ids

    def encode_without_bos(self, text: str, *, controls: bool, limit: TokenLimit | None = None) -> list[int]:
        """Encode without adding BOS. Unless `controls` is set, control tokens are encoded as plain text."""
        special_tokens = self._special_tokens if controls else self._tags
        return self._encode_split(special_tokens.split(checked(text)), limit)

    def decode(self, ids: Sequence[int]) -> str:
        """Decode ids, dropping the BOS and the prefix spaces that `encode` adds."""
        vocabulary, parts, prefixed = self.vocabulary, [], True
        for token in ids[1:] if list(ids[:1]) == self.bos_ids else ids:
            if not 0 <= token < len(vocabulary):
                raise InputError(f"There is no token {token}. Use ids from 0 to {len(vocabulary) - 1}.")
            part = vocabulary.bytes_of(token)
            is_special = vocabulary.tokens[token] in vocabulary.special_tokens
            parts.append(part.removeprefix(self._model.prefix) if prefixed and not is_special else part)
            prefixed = is_special and self._spacing.prefixes_every_run
        return b"".join(parts).decode(errors="replace")

    def _encode_split(self, pieces: Iterable[str], limit: TokenLimit | None) -> list[int]:
        ids: list[int] = []
        for place, piece in enumerate(self._spacing.apply(pieces)):
            if place % 2:
                ids.append(self.vocabulary.special_tokens[piece])
            elif piece:
                if limit:
                    self._add_in_chunks(ids, piece, limit)
                else:
                    ids += self._encode_plain(piece)
            if limit:
                limit.check(len(ids))
        return ids

    def _add_in_chunks(self, ids: list[int], text: str, limit: TokenLimit) -> None:
        start = 0
        while start < len(text):
            limit.check(len(ids))
            end = min(start + MAX_WORD_CHARS + 1, len(text))
            if end - start > _CHUNK:
                end = self._model.boundary(text, start + _CHUNK, end)
            if end - start > MAX_WORD_CHARS:
                limit.check(len(ids) + self.vocabulary.min_tokens(text[start:]))
                raise InputError(f"The text has over {MAX_WORD_CHARS:,} characters with no break. Split it.")
            if end - start > 2 * _CHUNK:
                limit.check(len(ids) + self.vocabulary.min_tokens(text[start:end]))
            ids += self._encode_plain(text[start:end])
            start = end

    def _encode_plain(self, text: str) -> list[int]:
        """Encode through a cache, since a chat resends all its earlier messages on every turn."""
        if (ids := self._cache.get(text)) is None:
            ids = self._model.encode(text)
            self._cache_size += len(text) + _ENTRY_SIZE
            if self._cache_size > _MAX_CACHED:
                self._cache, self._cache_size = {}, 0
            else:
                self._cache[text] = ids
        return ids
