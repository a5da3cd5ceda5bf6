"""SentencePiece BPE: repeatedly merge the adjacent pair with the best score, the leftmost on a tie.

`tokenizers` needs a strict order of merges, which cannot express that tie, so the loop is implemented here.
"""

import operator
import re
from collections.abc import Callable
from functools import cache
from heapq import heapify, heappop, heappush

import numpy as np

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.text.vocabulary import TokenType, Vocabulary

SPACE = "▁"

_BYTE_OF = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(0x100)}
# Any chunking gives the same tokens. This one gives short, recurring chunks whose edges seldom need repair.
_CHUNK = re.compile(f"{SPACE}{{0,64}}[^{SPACE}]{{1,64}}|{SPACE}{{1,64}}")

Pieces = list[str]


class SentencePiece:
    name = "SentencePiece"
    adds_bos, adds_eos = True, False

    def __init__(self, keys: Metadata) -> None:
        self.vocabulary = Vocabulary(keys, _bytes_of, default_ids={"unknown": 0, "bos": 1, "eos": 2})
        self.prefix = b" " if keys.flag("add_space_prefix", default=True) else b""
        tokens, kinds = self.vocabulary.tokens, self.vocabulary.types
        scores = keys.numbers("scores", default=np.zeros(len(tokens)))
        if len(scores) != len(tokens):
            raise ModelError(
                f"The tokenizer has {len(tokens)} tokens but {len(scores)} scores. "
                "Download or convert the model again."
            )
        # Merges must not rebuild an escaped special token, except one with SPACE, which only merges can make.
        self._ids = {
            text: token
            for token, (text, kind) in enumerate(zip(tokens, kinds, strict=True))
            if kind == TokenType.NORMAL or (kind == TokenType.USER_DEFINED and SPACE in text)
        }
        ranks = np.unique(-scores.astype(np.float64), return_inverse=True)[1].tolist()
        self._ranks = {text: ranks[token] for text, token in self._ids.items()}
        self._inner_pairs = {pair for text in self._ids for pair in map(operator.add, text, text[1:])}
        self._byte_ids = {_BYTE_OF[text][0]: token for token, text in enumerate(tokens) if text in _BYTE_OF}

    def encode(self, text: str) -> list[int]:
        """Merge one chunk at a time, and repair the boundaries between chunks.

        A tokenization is right exactly when each adjacent pair, merged afresh from its characters, gives the
        same pair. So a chunk absorbs the pieces before it until that holds at its left edge.
        """
        join: Callable[[str], Pieces] = cache(self._join)
        pieces: Pieces = []
        for chunk in _CHUNK.findall(text.replace(" ", SPACE)):
            fresh = join(chunk)
            while (
                pieces
                and pieces[-1][-1] + chunk[0] in self._inner_pairs
                and join(pieces[-1] + fresh[0]) != [pieces[-1], fresh[0]]
            ):
                chunk = pieces.pop() + chunk
                fresh = join(chunk)
            pieces += fresh
        ids_of = cache(self._ids_of)
        return [token for piece in pieces for token in ids_of(piece)]

    def boundary(self, text: str, start: int, end: int) -> int:
        """Find a boundary between two characters that are adjacent in no token."""
        near = text[start - 1 : end].replace(" ", SPACE)
        pairs = enumerate(map(operator.add, near, near[1:]), start)
        return next((place for place, pair in pairs if pair not in self._inner_pairs), end)

    def _join(self, text: str) -> Pieces:
        rank_of = self._ranks.get
        pieces = [*text, ""]  # each piece sits at its first character's index; other entries are empty
        before = list(range(-1, len(text)))
        queue = [
            (rank, place, pair)
            for place, pair in enumerate(map(operator.add, text, text[1:]))
            if (rank := rank_of(pair)) is not None
        ]
        heapify(queue)
        while queue:
            _, left, joined = heappop(queue)
            right = left + len(pieces[left])
            if left == right or pieces[left] + pieces[right] != joined:
                continue  # stale entry: one side has since been merged
            pieces[left], pieces[right] = joined, ""
            after = left + len(joined)
            before[after] = left
            if left and (rank := rank_of(pair := pieces[before[left]] + joined)) is not None:
                heappush(queue, (rank, before[left], pair))
            if pieces[after] and (rank := rank_of(pair := joined + pieces[after])) is not None:
                heappush(queue, (rank, left, pair))
        return list(filter(None, pieces))

    def _ids_of(self, piece: str) -> list[int]:
        if piece in self._ids:
            return [self._ids[piece]]
        if all(byte in self._byte_ids for byte in piece.encode()):
            return [self._byte_ids[byte] for byte in piece.encode()]
        if "unknown" not in self.vocabulary.special_ids:
            raise ModelError(f"The tokenizer has no token for {piece!r}. Leave it out, or use another model.")
        return [self.vocabulary.special_ids["unknown"]]


def _bytes_of(text: str) -> bytes:
    return _BYTE_OF.get(text) or text.replace(SPACE, " ").encode()
