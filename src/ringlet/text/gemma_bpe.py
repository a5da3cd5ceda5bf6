"""Gemma 4's tokenizer: BPE merges over SentencePiece-style tokens, applied one line at a time."""

import re

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.text.merges import Bpe
from ringlet.text.sentencepiece import SPACE, SentencePiece

_LINE_OR_GAP = re.compile(r"[^\n]+|\n+")


class GemmaBpe(SentencePiece):
    name = "BPE of SentencePiece's tokens"

    def __init__(self, keys: Metadata) -> None:
        super().__init__(keys)
        if len(self._byte_ids) < 0x100:  # `tokenizers` would drop the characters that need them
            raise ModelError("The tokenizer lacks some of its byte tokens. Convert the model again.")
        self.prefix, self._bpe = b"", Bpe(keys, byte_tokens=True)
        self._whole_gaps = {text: [token] for text, token in self._ids.items() if not text.strip("\n")}

    def encode(self, text: str) -> list[int]:
        runs = _LINE_OR_GAP.findall(text.replace(" ", SPACE))
        distinct = list(set(runs))
        ids_of = dict(zip(distinct, self._bpe.encode(distinct), strict=True)) | self._whole_gaps
        return [token for run in runs for token in ids_of[run]]
