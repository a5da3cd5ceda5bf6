"""`ringlet.load_tokenizer`: a file's tokenizer without its model, and without PyTorch."""

import operator
import os
from collections.abc import Iterable

from ringlet.errors import InputError
from ringlet.gguf import open_first_part
from ringlet.text import tokenizer


def load_tokenizer(path: str | os.PathLike[str]) -> "Tokenizer":
    """The tokenizer in a GGUF file, which may hold a vocabulary alone. Only the header is read."""
    return Tokenizer(tokenizer.Tokenizer(open_first_part(path).metadata))


class Tokenizer:
    """Made by `load_tokenizer`. `len` gives the number of ids. Threads may share it."""

    def __init__(self, inner: tokenizer.Tokenizer, /) -> None:
        self._inner = inner

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        """Markers become their own tokens. `add_special` adds the BOS and EOS that the file asks for."""
        if not isinstance(text, str):
            raise InputError(f"Cannot encode a {type(text).__name__}. Give a string.")
        if add_special:
            return self._inner.encode(text) + self._inner.eos_ids
        return self._inner.encode_without_bos(text, controls=True)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ids, markers included, but for a leading BOS that `add_special` would add."""
        try:
            tokens = [operator.index(token) for token in ids]
        except TypeError:
            raise InputError("These are not token ids. Give a flat list of integers.") from None
        return self._inner.decode(tokens)

    def __len__(self) -> int:
        return len(self._inner.vocabulary)
