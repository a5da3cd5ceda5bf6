"""The vocabulary as llguidance sees it."""

from collections.abc import Collection

from ringlet.errors import InputError
from ringlet.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # llguidance's prefix for a special token, which no text matches


class GrammarTokenizer:
    """Adapts our tokenizer to llguidance. The control tokens in `controls` match as ordinary text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, controls: Collection[str], ends: Collection[int] = ()) -> None:
        self._tokenizer, self._has_controls, vocabulary = tokenizer, bool(controls), tokenizer.vocabulary
        self.tokens = [
            _SPECIAL * (vocabulary.is_control(token) and text not in controls) + vocabulary.bytes_of(token)
            for token, text in enumerate(vocabulary.tokens)
        ]
        self.ends = sorted({*vocabulary.end_tokens, *ends})
        if not self.ends:
            raise InputError(
                "This model has no end token, so no grammar can end. Leave out tools and formats."
            )
        for token in self.ends:
            self.tokens[token] = _SPECIAL + self.tokens[token].removeprefix(_SPECIAL)
        self.eos_token_id = self.ends[0]
        self._ids = {data: token for token, data in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        """Encode `text`, falling back on greedy matching if the ids decode differently (an added space)."""
        ids = self._tokenizer.encode_without_bos(text.decode(errors="replace"), controls=self._has_controls)
        return ids if b"".join(self.tokens[token] for token in ids) == text else self._longest_first(text)

    def text_of(self, token: int) -> bytes:
        return b"" if self.tokens[token].startswith(_SPECIAL) else self.tokens[token]

    def id_of(self, text: str) -> int | None:
        """Return the one token that spells `text`, special or not."""
        return self._ids.get(_SPECIAL + text.encode(), self._ids.get(text.encode()))

    def _longest_first(self, text: bytes) -> list[int]:
        ids = []
        while text:
            size = next((n for n in range(min(len(text), self._longest), 0, -1) if text[:n] in self._ids), 0)
            ids += [self._ids[text[:size]]] if size else []
            text = text[size or 1 :]
        return ids
