"""Decodes pictures into tiles. A chat sends its pictures again with every turn, so the work is cached."""

import threading
from collections import OrderedDict

import numpy as np

from ringlet.media.lru import ArrayCache
from ringlet.media.picture import Picture
from ringlet.media.processors import Processor

CACHE_BYTES = 128 << 20
MAX_CHECKED = 4096  # digests of pictures that are known to decode

_DECODERS = threading.Semaphore(2)  # The largest picture takes about 1 GB while it is decoded.


class Tiler:
    def __init__(self, processor: Processor, *, mrope: bool, bidirectional: bool) -> None:
        self.processor, self.mrope, self.bidirectional = processor, mrope, bidirectional
        self._pixels, self._checked = ArrayCache(CACHE_BYTES), OrderedDict[bytes, None]()

    def check(self, picture: Picture) -> None:
        """Decode a new picture now, so that damage fails its own request and the engine need not wait."""
        if picture.digest not in self._checked:
            self.pixels(picture, 0)
            self._checked[picture.digest] = None
            if len(self._checked) > MAX_CHECKED:
                self._checked.popitem(last=False)

    def pixels(self, picture: Picture, index: int) -> np.ndarray:
        """Return one of a picture's tiles, as `[height, width, 3]` bytes."""
        if (tiles := self._pixels.get(picture.digest)) is None:
            with _DECODERS:
                tiles = np.stack([np.asarray(tile) for tile in self.processor.tiles(picture.decode())])
            self._pixels.put(picture.digest, tiles)
        return np.asarray(tiles[index])
