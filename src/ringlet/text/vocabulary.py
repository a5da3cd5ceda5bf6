"""The vocabulary: each token's bytes and type, and which tokens end a reply."""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import cached_property

import numpy as np

from ringlet.errors import ModelError
from ringlet.gguf import Metadata


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # delimits a turn, like <|im_end|>; never shown in a reply
    USER_DEFINED = 4  # matched whole, like <think>; shown
    UNUSED = 5  # pads the vocabulary to the head's width
    BYTE = 6  # SentencePiece's byte fallback


# A file names one EOS id, but models also stop at these. The last row ends a fill-in-the-middle.
_END_TEXTS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "</s>", "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>"),
    *("<turn|>", "<|tool_response>", "[EOT]", "[EOS]"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
_ALSO_WORDS = {"<eos>", "</s>", "[EOT]", "[EOS]"}  # Qwen's vocabulary, for one, has </s> as ordinary text.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class Vocabulary:
    def __init__(
        self, metadata: Metadata, token_bytes: Callable[[str], bytes], *, default_ids: Mapping[str, int]
    ) -> None:
        """`metadata` holds the keys under `tokenizer.ggml.`. `token_bytes` gives a plain token's bytes."""
        self._token_bytes = token_bytes
        self.tokens: Sequence[str] = metadata.texts("tokens")
        self.types: list[int] = metadata.numbers("token_type", np.full(len(self), TokenType.NORMAL)).tolist()
        if len(self.types) != len(self):
            raise ModelError(
                f"The tokenizer has {len(self)} tokens but {len(self.types)} token types. "
                "Download or convert the model again."
            )
        unmerged = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        always_ends = set(_END_TEXTS) - _ALSO_WORDS
        self._kinds = kinds = np.array(self.types)
        is_end = np.fromiter(map(always_ends.__contains__, self.tokens), bool, len(self))
        special = np.flatnonzero(np.isin(kinds, unmerged) | (kinds == TokenType.NORMAL) & is_end).tolist()
        self.special_tokens = {self.tokens[token]: token for token in special if self.tokens[token]}
        self.special_ids = {
            role: token
            for role in ("bos", "unknown", "padding", *_END_ROLES)
            if 0 <= (token := metadata.integer(f"{role}_token_id", default_ids.get(role, -1))) < len(self)
        }
        ends = {text: self.special_tokens[text] for text in _END_TEXTS if text in self.special_tokens}
        for token in ends.values():
            self.types[token] = TokenType.CONTROL  # some files call them user-defined, or even normal
        if {"<|return|>", "<|call|>"} <= ends.keys():
            ends.pop("<|end|>", None)  # in gpt-oss it closes one message of a reply that goes on
        named = [self.special_ids[role] for role in _END_ROLES if role in self.special_ids]
        listed = metadata.numbers("eos_token_ids", np.empty(0)).tolist()  # as Ollama writes them
        self._suppressed = set(metadata.numbers("suppress_tokens", np.empty(0)).tolist())
        self.end_tokens = frozenset([*ends.values(), *named, *(int(t) for t in listed if 0 <= t < len(self))])

    def __len__(self) -> int:
        return len(self.tokens)

    def allowed_token_mask(self) -> list[bool]:
        """Return the allowed-token mask: for each id, whether it may be sampled."""
        allowed = self._kinds != TokenType.UNUSED
        allowed[[int(token) for token in self._suppressed if 0 <= token < len(self)]] = False
        allowed[list(self.end_tokens)] = True
        return list(allowed.tolist())

    def matches(self, other: "Vocabulary") -> bool:
        """Return whether both vocabularies give each id the same text, ignoring padding tokens."""
        ours, theirs = (
            {token: text for token, text in enumerate(each.tokens) if each.types[token] != TokenType.UNUSED}
            for each in (self, other)
        )
        return ours == theirs

    def min_tokens(self, text: str) -> int:
        """Return a lower bound on the token count, from the longest token made of this text's bytes."""
        spelling = text.encode()
        present = bytes(byte for byte in range(0x100) if byte in spelling)
        longest = next((len(each) for each in self._longest_first if not each.strip(present)), 1)
        return len(spelling) // longest

    @cached_property
    def _longest_first(self) -> list[bytes]:
        return sorted(filter(None, map(self.bytes_of, range(len(self)))), key=len, reverse=True)

    def is_control(self, token: int) -> bool:
        return self.types[token] in (TokenType.CONTROL, TokenType.UNKNOWN)

    def bytes_of(self, token: int) -> bytes:
        text = self.tokens[token]
        if self.types[token] == TokenType.UNUSED:
            return b""
        return text.encode() if text in self.special_tokens else self._token_bytes(text)
