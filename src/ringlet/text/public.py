"""`ringlet.load_tokenizer`, which loads a file's tokenizer without the model or PyTorch."""

import operator
import os
from collections.abc import Iterable

from ringlet.errors import InputError
from ringlet.gguf import open_first_part
from ringlet.text import tokenizer


def load_tokenizer(path: str | os.PathLike[str]) -> "Tokenizer":
    """Load the tokenizer of a GGUF file, which may be vocabulary-only. Only the header is read."""
    return Tokenizer(tokenizer.Tokenizer(open_first_part(path).metadata))


class Tokenizer:
    """A thread-safe tokenizer, made by `load_tokenizer`. `len` gives the vocabulary size."""

    def __init__(self, inner: tokenizer.Tokenizer, /) -> None:
        self._inner = inner

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        """Encode text, parsing special tokens. `add_special` adds BOS and EOS if the file asks for them."""
        if not isinstance(text, str):
            raise InputError(f"Cannot encode a {type(text).__name__}. Give a string.")
        if add_special:
            return self._inner.encode(text) + self._inner.eos_ids
        return self._inner.encode_without_bos(text, controls=True)

    def decode(self, ids: Iterable[int]) -> str:
        """Decode ids, including special tokens, except for a leading BOS that `add_special` would add."""
        try:
            tokens = [operator.index(token) for token in ids]
        except TypeError:
            raise InputError("These are not token ids. Give a flat list of integers.") from None
        return self._inner.decode(tokens)

    def __len__(self) -> int:
        return len(self._inner.vocabulary)
