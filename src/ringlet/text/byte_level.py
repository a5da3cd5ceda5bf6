"""Byte-level BPE: a pre-tokenizer splits text into words, and ranked merges join each word's bytes."""

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.text.merges import Bpe
from ringlet.text.pre_tokenizers import NORMAL_FORMS, PRE_TOKENIZERS
from ringlet.text.vocabulary import Vocabulary

# GPT-2's byte alphabet: a printable Latin-1 byte maps to itself, and the others to U+0100 onwards.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(byte): byte for byte in range(0x100)} | {
    chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}


class ByteLevel:
    prefix, adds_eos = b"", False

    def __init__(self, keys: Metadata) -> None:
        rule = PRE_TOKENIZERS[keys.text("pre")]
        self.name = f"byte-level BPE ({keys['pre']})"
        self.vocabulary = Vocabulary(keys, _bytes_of, default_ids={})
        self.adds_bos, self._boundary = rule.adds_bos, rule.boundary
        cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
        to_alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._bpe = Bpe(keys, whole_words=keys.flag("ignore_merges", rule.whole_words))
        if (form := keys.text("normalizer.form", rule.normal_form or "none")) not in NORMAL_FORMS:
            raise ModelError(f"The tokenizer has the Unicode form {form[:80]!r}. Convert the model again.")
        if form != "none":
            self._bpe.normalizer = getattr(normalizers, form)()
        self._bpe.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_alphabet])

    def encode(self, text: str) -> list[int]:
        return self._bpe.encode([text])[0]

    def boundary(self, text: str, start: int, end: int) -> int:
        return found.start() if (found := self._boundary.search(text, start, end)) else end


def _bytes_of(text: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, text))
    except KeyError:
        return text.encode()  # added tokens are stored as plain text
