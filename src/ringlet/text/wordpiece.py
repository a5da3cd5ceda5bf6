"""BERT's WordPiece tokenizer: greedy longest match within each word."""

import re

import tokenizers

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.text.sentencepiece import SPACE
from ringlet.text.vocabulary import Vocabulary

_BOUNDARY = re.compile(r"[ \t\r\n]")
_MAX_WORDS, _MAX_WORD_CHARS = 100_000, 24  # in the cache


class WordPiece:
    name, prefix = "WordPiece", b" "
    adds_bos = adds_eos = True

    def __init__(self, keys: Metadata) -> None:
        roles = {"unknown": 100, "bos": keys.integer("cls_token_id", 101)}
        roles["eos"] = keys.integer("seperator_token_id", 102)  # sic: GGUF's spelling
        self.vocabulary = Vocabulary(keys, lambda text: text.replace(SPACE, " ").encode(), default_ids=roles)
        if "unknown" not in self.vocabulary.special_ids:
            raise ModelError("The tokenizer has no token for unknown words. Convert the model again.")
        # GGUF marks the tokens that start a word, and `tokenizers` those that do not.
        texts = [text[1:] if text.startswith(SPACE) else f"##{text}" for text in self.vocabulary.tokens]
        ids = {text: token for token, text in enumerate(texts)}
        unknown = self.vocabulary.special_ids["unknown"]
        self._wordpiece = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=texts[unknown]))
        lower = keys.flag("normalizer.lowercase", True)
        self._wordpiece.normalizer = tokenizers.normalizers.BertNormalizer(
            lowercase=lower, strip_accents=keys.flag("normalizer.strip_accents", lower)
        )
        self._wordpiece.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        self._words: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        """Encode through a cache of words. No token crosses a space, and most words are common."""
        if len(self._words) > _MAX_WORDS:
            self._words = {}
        words, known, fresh = text.split(" "), self._words, {}
        if missing := [*set(words).difference(known)]:
            encodings = self._wordpiece.encode_batch_fast(missing)
            fresh = {word: encoding.ids for word, encoding in zip(missing, encodings, strict=True)}
            known.update({word: ids for word, ids in fresh.items() if len(word) <= _MAX_WORD_CHARS})
        return [token for word in words for token in (fresh[word] if word in fresh else known[word])]

    def boundary(self, text: str, start: int, end: int) -> int:
        return found.start() if (found := _BOUNDARY.search(text, start, end)) else end
