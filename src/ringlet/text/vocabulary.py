"""What each id is: its bytes, its kind, and whether it ends a reply."""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import cached_property

import numpy as np

from ringlet.errors import ModelError
from ringlet.gguf import Metadata


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # frames a turn, like <|im_end|>; never shown in a reply
    USER_DEFINED = 4  # matched whole, like <think>; shown
    UNUSED = 5  # pads the vocabulary to the head's width
    BYTE = 6  # spells a character that SentencePiece has no token for


# A file names one EOS id, but models also stop at these. The last row ends a fill-in-the-middle.
_END_MARKERS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "</s>", "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>"),
    *("<turn|>", "<|tool_response>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class Vocabulary:
    def __init__(
        self, metadata: Metadata, unspell: Callable[[str], bytes], *, default_ids: Mapping[str, int]
    ) -> None:
        """`metadata` holds the keys under `tokenizer.ggml.`. `unspell` gives a plain token's bytes."""
        self._unspell = unspell
        self.tokens: Sequence[str] = metadata.texts("tokens")
        self.kinds: list[int] = metadata.numbers("token_type", np.full(len(self), Kind.NORMAL)).tolist()
        if len(self.kinds) != len(self):
            raise ModelError(
                f"The tokenizer has {len(self)} tokens but {len(self.kinds)} token types. "
                "Download or convert the model again."
            )
        unmerged = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        self.markers = {
            text: token
            for token, (text, kind) in enumerate(zip(self.tokens, self.kinds, strict=True))
            if kind in unmerged and text
        }
        self.named = {
            role: token
            for role in ("bos", "unknown", "padding", *_END_ROLES)
            if 0 <= (token := metadata.integer(f"{role}_token_id", default_ids.get(role, -1))) < len(self)
        }
        ends = {text: self.markers[text] for text in _END_MARKERS if text in self.markers}
        for token in ends.values():
            self.kinds[token] = Kind.CONTROL  # some files call them user-defined
        if {"<|return|>", "<|call|>"} <= ends.keys():
            ends.pop("<|end|>", None)  # in gpt-oss it closes one message of a reply that goes on
        self.end_tokens = frozenset(
            [*ends.values(), *(self.named[role] for role in _END_ROLES if role in self.named)]
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def drawable(self) -> list[bool]:
        """For each id, whether a sampler may choose it."""
        return [kind != Kind.UNUSED or token in self.end_tokens for token, kind in enumerate(self.kinds)]

    def matches(self, other: "Vocabulary") -> bool:
        """Whether each id means the same. Two files of one family may pad their vocabularies differently."""
        ours, theirs = (
            {token: text for token, text in enumerate(each.tokens) if each.kinds[token] != Kind.UNUSED}
            for each in (self, other)
        )
        return ours == theirs

    def fewest_tokens(self, text: str) -> int:
        """A bound that needs no encoding: no token is longer than the longest made of this text's bytes."""
        spelling = text.encode()
        present = bytes(byte for byte in range(0x100) if byte in spelling)
        longest = next((len(each) for each in self._longest_first if not each.strip(present)), 1)
        return len(spelling) // longest

    @cached_property
    def _longest_first(self) -> list[bytes]:
        return sorted(filter(None, map(self.bytes_of, range(len(self)))), key=len, reverse=True)

    def is_control(self, token: int) -> bool:
        return self.kinds[token] in (Kind.CONTROL, Kind.UNKNOWN)

    def bytes_of(self, token: int) -> bytes:
        text = self.tokens[token]
        if self.kinds[token] == Kind.UNUSED:
            return b""
        return text.encode() if text in self.markers else self._unspell(text)
