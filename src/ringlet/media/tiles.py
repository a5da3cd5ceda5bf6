"""The tiles of a prompt's pictures, and what they change for its tokens: cache keys, positions and masks."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Grid(NamedTuple):
    """A tile's size in tokens."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True, eq=False)
class Tile:
    """What an encoder reads at once: a whole picture, or for some models a part of one."""

    start: int  # the position of its first token in the prompt
    grid: Grid
    digest: bytes  # Tiles with equal digests have equal embeddings.
    pixels: Callable[[], NDArray[np.uint8]]  # returns RGB, `[height, width, 3]`

    @property
    def stop(self) -> int:
        return self.start + self.grid.tokens


class PromptMedia:
    """A prompt's tiles, in order. With `bidirectional`, all tokens of a tile attend to each other."""

    def __init__(self, tiles: Sequence[Tile], *, mrope: bool = False, bidirectional: bool = False) -> None:
        self.tiles, self._bidirectional = tiles, bidirectional
        self._coordinates = _mrope_coordinates(tiles) if mrope else None

    def within(self, start: int, stop: int) -> list[Tile]:
        """Return the tiles that have a token among these positions."""
        if start >= self.tiles[-1].stop:
            return []
        return [tile for tile in self.tiles if tile.start < stop and start < tile.stop]

    def stamp(self, ids: NDArray[np.int32]) -> None:
        """Overwrite each tile's placeholders with negative numbers that derive from its digest."""
        for tile in self.within(0, len(ids)):
            own = ids[tile.start : tile.stop]
            own[:] = np.frombuffer(hashlib.shake_128(tile.digest).digest(4 * len(own)), "<i4") | -(1 << 31)

    def chunk_stop(self, stop: int) -> int:
        """Move the end of a prefill chunk back, if it would cut a tile that must be seen whole."""
        cut = self.within(stop, stop) if self._bidirectional else []
        return cut[0].start if cut else stop

    def coordinates(self, start: int, stop: int) -> np.ndarray | None:
        """Return M-RoPE's `[tokens, 3]` coordinates for these positions, if the model has M-RoPE."""
        if self._coordinates is None:
            return None
        at, last = np.arange(start, stop), len(self._coordinates) - 1
        return np.asarray(self._coordinates[np.minimum(at, last)] + np.maximum(at - last, 0)[:, None])

    def key_ranges(self, start: int, stop: int) -> np.ndarray | None:
        """Return the start and stop of the keys that each of these positions sees, unless they are causal."""
        if not (self._bidirectional and (tiles := self.within(start, stop))):
            return None
        stops = np.arange(start, stop) + 1
        for tile in tiles:
            stops[max(tile.start - start, 0) : tile.stop - start] = tile.stop
        return np.stack([np.zeros_like(stops), stops], 1)


def _mrope_coordinates(tiles: Sequence[Tile]) -> np.ndarray:
    """List coordinates through the first token after the last tile. A tile advances by its longer side."""
    runs, done, position = [], 0, 0
    for tile in tiles:
        runs.append(position + np.arange(tile.start - done)[:, None].repeat(3, 1))
        position += tile.start - done
        runs.append(position + np.indices((1, *tile.grid)).reshape(3, -1).T)
        done, position = tile.stop, position + max(tile.grid)
    return np.concatenate([*runs, [[position] * 3]]).astype(np.int32)
