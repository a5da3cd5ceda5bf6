"""SentencePiece's Unigram tokenizer, as XLM-R has it: the split of each word with the best sum of scores."""

import re

import numpy as np
import tokenizers
from tokenizers import Regex, normalizers

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.text.sentencepiece import SPACE
from ringlet.text.vocabulary import TokenType, Vocabulary

_BOUNDARY = re.compile(r"(?<=\S) ")


class Unigram:
    name = "Unigram"
    adds_bos, adds_eos = False, True

    def __init__(self, keys: Metadata) -> None:
        roles = {"unknown": 2, "eos": 1}
        self.vocabulary = Vocabulary(keys, lambda text: text.replace(SPACE, " ").encode(), default_ids=roles)
        self.prefix = b" " if keys.flag("add_space_prefix", False) else b""
        tokens, kinds, scores = self.vocabulary.tokens, self.vocabulary.types, keys.numbers("scores").tolist()
        # Spaces have become SPACE by the time of the search, so a piece that holds one is never found.
        pieces = [
            (text, score) if kind == TokenType.NORMAL else (f" {text}", 0.0)
            for text, kind, score in zip(tokens, kinds, scores, strict=False)
        ]
        charsmap = keys.numbers("precompiled_charsmap", np.empty(0)).astype(np.uint8).tobytes()
        if len(scores) != len(tokens) or "unknown" not in self.vocabulary.special_ids:
            raise ModelError("The tokenizer lacks scores, or its unknown token. Convert the model again.")
        try:
            steps: list[normalizers.Normalizer] = [normalizers.Precompiled(charsmap)] if charsmap else []
        except Exception:  # `tokenizers` raises no narrower class.
            raise ModelError("The tokenizer's precompiled_charsmap is damaged. Convert it again.") from None
        if keys.flag("remove_extra_whitespaces", False):
            steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r" \z"), "")]
        model = tokenizers.models.Unigram(pieces, self.vocabulary.special_ids["unknown"])
        self._unigram = tokenizers.Tokenizer(model)
        self._unigram.normalizer = normalizers.Sequence(steps)
        self._unigram.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(SPACE, prepend_scheme="never")

    def encode(self, text: str) -> list[int]:
        (encoding,) = self._unigram.encode_batch_fast([text])
        return list(encoding.ids)

    def boundary(self, text: str, start: int, end: int) -> int:
        return found.start() if (found := _BOUNDARY.search(text, start, end)) else end
