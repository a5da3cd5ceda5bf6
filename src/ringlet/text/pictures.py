"""Carries a chat's pictures through its template.

Each picture becomes a random word, which no user can forge and any template keeps. In the rendered text, the
model's own markers and a placeholder for each embedding then take that word's place.
"""

import hashlib
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from ringlet.errors import InputError
from ringlet.media.tiles import Grid, PromptMedia, Tile
from ringlet.progress import note
from ringlet.text.chat import Message, checked_messages
from ringlet.text.token_limit import TokenLimit
from ringlet.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ringlet.media.picture import Picture
    from ringlet.media.tiler import Tiler

MAX_PICTURES, MAX_TOTAL_PIXELS = 256, 2_000_000_000  # in one prompt


def check_count(pictures: int) -> None:
    if pictures > MAX_PICTURES:
        raise InputError(f"A chat may hold {MAX_PICTURES} pictures at most. Leave out the oldest.")


class ChatPictures:
    """The pictures of one chat. `messages` has a word in the place of each."""

    def __init__(self, messages: Sequence[Message], tokenizer: Tokenizer, tiler: "Tiler | None") -> None:
        self._tokenizer, self._tiler, self._word = tokenizer, tiler, f"picture{secrets.token_hex(12)}"
        self._pictures: list[Picture] = []
        self._leading: set[int] = set()  # the pictures that begin their message
        self.messages = [*map(self._with_words, checked_messages(messages))]
        if sum(width * height for width, height in (p.size for p in self._pictures)) > MAX_TOTAL_PIXELS:
            raise InputError(
                f"A chat's pictures may have {MAX_TOTAL_PIXELS:,} pixels in all. Scale them down."
            )

    def encode(self, text: str, limit: TokenLimit | None = None) -> tuple[list[int], PromptMedia | None]:
        """Encode the rendered chat, and return its ids and its tiles."""
        tokenizer, tiler = self._tokenizer, self._tiler
        if not (tiler and self._pictures):
            return tokenizer.encode_escaped(text, limit), None
        pending, *rest = re.split(f"{self._word}n([0-9]+)x", text)
        numbers = [*map(int, rest[::2])]
        if len(set(numbers)) < len(self._pictures):
            raise InputError("The chat template leaves out a picture. Move it to a user's message.")
        ids, tiles = list[int](), list[Tile]()
        placeholder = tokenizer.vocabulary.special_tokens.get(tiler.processor.placeholder, 0)
        for number, following in zip(numbers, rest[1::2], strict=True):
            picture, first = self._pictures[number], len(tiles)
            if tiler.processor.hugs_role and number in self._leading:
                pending = pending.removesuffix(" ")
            for piece in tiler.processor.layout(*picture.size):
                if isinstance(piece, str):
                    pending += piece
                    continue
                ids += tokenizer.encode_escaped(pending, limit, add_bos=not ids)
                tiles.append(_tile(tiler, picture, len(tiles) - first, len(ids), piece))
                ids, pending = ids + [placeholder] * piece.tokens, ""
            pending += following
            if limit:
                limit.check(len(ids))
        ids += tokenizer.encode_escaped(pending, limit, add_bos=False)
        if not limit or len(ids) < (limit.context or 0):  # Else the prompt is only counted, or is refused.
            for picture in self._pictures:
                tiler.check(picture)
        return ids, PromptMedia(tiles, mrope=tiler.mrope, bidirectional=tiler.bidirectional)

    def _with_words(self, message: Message) -> Message:
        if message.get("images"):
            note("A message's 'images' is left out; put each picture into the list of its content.")
        if not isinstance(parts := message.get("content"), list | tuple):
            return message
        return {**message, "content": [self._as_text(part, not at) for at, part in enumerate(parts)]}

    def _as_text(self, part: object, leads: bool) -> object:
        match part:
            case {"type": "image_url", "image_url": {"url": source} | source}:
                pass
            case {"type": "image", **fields}:
                source = next((fields[key] for key in ("image", "path", "url") if key in fields), None)
            case str():
                return {"type": "text", "text": part}
            case Mapping() | None | int() | float() | list():
                return part
            case source:
                pass
        if not self._tiler:
            raise InputError(
                "This model cannot see pictures. Run one that can, with its projector (--mmproj)."
            )
        if source is None:
            raise InputError("An image part has no picture. Write {'type': 'image', 'image': Path('a.png')}.")
        from ringlet.media.picture import Picture

        check_count((number := len(self._pictures)) + 1)
        self._pictures.append(Picture(source, f"Picture {number + 1}"))
        self._leading |= {number} if leads else set()
        return {"type": "text", "text": f"{self._word}n{number}x"}


def _tile(tiler: "Tiler", picture: "Picture", index: int, start: int, grid: Grid) -> Tile:
    digest = hashlib.sha256(picture.digest + repr((tiler.processor, index)).encode()).digest()
    return Tile(start, grid, digest, partial(tiler.pixels, picture, index))
