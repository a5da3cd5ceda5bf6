"""What each id is: its bytes, its kind, and whether it ends a reply."""

from collections.abc import Sequence
from enum import IntEnum

from ringlet.errors import ModelError
from ringlet.gguf import Metadata


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # frames a turn, like <|im_end|>; never shown in a reply
    USER_DEFINED = 4  # matched whole, like <think>; shown
    UNUSED = 5  # pads the vocabulary to the head's width


# A file names one EOS id, but models also stop at these. The last row ends a fill-in-the-middle.
_END_MARKERS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "</s>", "<｜end▁of▁sentence｜>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

# Tokens are spelled in GPT-2's alphabet: a byte that prints as Latin-1 is itself, the rest count from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(byte): byte for byte in range(0x100)} | {
    chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        """`metadata` holds the keys under `tokenizer.ggml.`."""
        self.tokens: Sequence[str] = list(metadata.array("tokens"))
        self.kinds = [int(kind) for kind in metadata.array("token_type", default=[Kind.NORMAL] * len(self))]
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
            if 0 <= (token := metadata.integer(f"{role}_token_id", default=-1)) < len(self)
        }
        self.end_tokens = frozenset(
            [self.named[role] for role in _END_ROLES if role in self.named]
            + [self.markers[text] for text in _END_MARKERS if text in self.markers]
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def drawable(self) -> list[bool]:
        """For each id, whether a sampler may choose it."""
        return [kind != Kind.UNUSED or token in self.end_tokens for token, kind in enumerate(self.kinds)]

    def is_control(self, token: int) -> bool:
        return self.kinds[token] in (Kind.CONTROL, Kind.UNKNOWN)

    def bytes_of(self, token: int) -> bytes:
        text = self.tokens[token]
        if self.kinds[token] == Kind.UNUSED:
            return b""
        if text in self.markers or not all(character in _BYTE_OF for character in text):
            return text.encode()  # added tokens are stored as plain text
        return bytes(_BYTE_OF[character] for character in text)
