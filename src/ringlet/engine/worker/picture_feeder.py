"""Gets each request the embeddings of its next tiles, with one step's worth of encoding in a step."""

from collections.abc import Generator

import numpy as np

from ringlet.engine.core.request import Request
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.engine.worker.vision_runner import VisionRunner
from ringlet.media.lru import ArrayCache
from ringlet.media.tiles import Tile

CACHE_BYTES = 128 << 20  # of embeddings on the host, for prompts that share a picture but no prefix


class PictureFeeder:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._cache = VisionRunner(runner), ArrayCache(CACHE_BYTES)
        self._job: tuple[Tile, Generator[float, None, np.ndarray]] | None = None
        self._allowance = 0.0
        self.encoded_tiles = 0

    def start_step(self) -> None:
        self._allowance = 1.0

    def feed(self, request: Request, stop: int) -> bool:
        """Encode what the request needs up to position `stop`, and return whether all of it is ready."""
        assert request.media
        for tile in request.media.within(request.num_computed_tokens, stop):
            while tile not in request.embeddings:
                if (rows := self._cache.get(tile.digest)) is not None:
                    request.embeddings[tile] = rows
                elif self._allowance > 0:
                    self._advance(tile)
                else:
                    return False
        return True

    def _advance(self, wanted: Tile) -> None:
        """Run one piece of the tile that is under way, or else of this one. An error drops the tile."""
        (tile, pieces), self._job = self._job or (wanted, self._runner.encode(wanted)), None
        try:
            self._allowance -= next(pieces)
            self._job = tile, pieces
        except StopIteration as done:
            self._cache.put(tile.digest, done.value)
            self.encoded_tiles += 1
