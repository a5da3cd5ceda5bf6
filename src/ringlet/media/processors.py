"""How each family of models resizes a picture, cuts it into tiles, and marks those in a prompt.

Sizes and filters are those of the Pillow image processors in `transformers`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from PIL.Image import Image, Resampling

from ringlet.media.tiles import Grid


@dataclass(frozen=True)
class Processor(ABC):
    side: int  # the pixels on a side of one token
    max_tokens: int  # in one tile

    markers: ClassVar[tuple[str, str]]  # the special tokens before and after a picture
    placeholder: ClassVar[str]  # the token that stands in a prompt for each of a tile's embeddings
    resampling: ClassVar[Resampling] = Resampling.BICUBIC
    hugs_role: ClassVar[bool] = False  # whether no space parts a role's name from a picture that follows it

    @abstractmethod
    def grid(self, width: int, height: int) -> Grid: ...

    def layout(self, width: int, height: int) -> list[str | Grid]:
        """Return the prompt's text for a picture, with the grid of each tile in its place."""
        return [self.markers[0], self.grid(width, height), self.markers[1]]

    def tiles(self, image: Image) -> list[Image]:
        """Return an image for each grid of the layout."""
        rows, columns = self.grid(*image.size)
        return [image.resize((columns * self.side, rows * self.side), self.resampling)]

    def _within_limit(self, rows: int, columns: int) -> Grid:
        """Give a thin strip one token across, and shorten it to `max_tokens`."""
        short = min(max(min(rows, columns), 1), math.isqrt(self.max_tokens))
        long = min(max(rows, columns, 1), self.max_tokens // short)
        return Grid(short, long) if rows <= columns else Grid(long, short)


@dataclass(frozen=True)
class QwenProcessor(Processor):
    """Rounds each side to whole tokens, and scales only a picture whose area is out of bounds."""

    min_tokens: float

    markers = "<|vision_start|>", "<|vision_end|>"
    placeholder = "<|image_pad|>"

    def grid(self, width: int, height: int) -> Grid:
        rows, columns = round(height / self.side), round(width / self.side)
        if rows * columns > self.max_tokens:
            shrink = math.sqrt(height * width / (self.max_tokens * self.side**2))
            rows, columns = (math.floor(pixels / shrink / self.side) for pixels in (height, width))
        elif rows * columns < self.min_tokens:
            grow = math.sqrt(self.min_tokens * self.side**2 / (height * width))
            rows, columns = (math.ceil(pixels * grow / self.side) for pixels in (height, width))
        return self._within_limit(rows, columns)


class Gemma3Processor(Processor):
    """Stretches every picture to one square."""

    markers = "<start_of_image>", "<end_of_image>"
    placeholder = "<image_soft_token>"
    resampling = Resampling.BILINEAR

    def grid(self, width: int, height: int) -> Grid:
        return Grid(*[math.isqrt(self.max_tokens)] * 2)

    def layout(self, width: int, height: int) -> list[str | Grid]:
        return ["\n\n", *super().layout(width, height), "\n\n"]


class Gemma4Processor(Processor):
    """Scales every picture, up or down, to nearly `max_tokens`."""

    markers = "<|image>", "<image|>"
    placeholder = "<pad>"  # Per-layer embeddings look up this token for a picture's rows.

    def grid(self, width: int, height: int) -> Grid:
        factor = math.sqrt(self.max_tokens * self.side**2 / (height * width))
        return self._within_limit(*(math.floor(factor * pixels / self.side) for pixels in (height, width)))


@dataclass(frozen=True)
class Idefics3Processor(Processor):
    """Scales the longer side to `longest_edge`, cuts the picture into squares, and adds an overview."""

    longest_edge: int

    markers = "<fake_token_around_image>", "<fake_token_around_image>"
    placeholder = "<image>"
    resampling = Resampling.LANCZOS
    hugs_role = True

    def grid(self, width: int, height: int) -> Grid:
        return Grid(*[math.isqrt(self.max_tokens)] * 2)

    def layout(self, width: int, height: int) -> list[str | Grid]:
        fake, grid = self.markers[0], self.grid(width, height)
        columns, rows = (pixels // self._square for pixels in self._sizes(width, height)[1])
        pieces: list[str | Grid] = []
        for row in range(rows if rows * columns > 1 else 0):
            for column in range(columns):
                pieces += [f"{fake}<row_{row + 1}_col_{column + 1}>", grid]
            pieces.append("\n")
        return [*pieces, "\n" * bool(pieces) + f"{fake}<global-img>", grid, fake]

    def tiles(self, image: Image) -> list[Image]:
        for size in self._sizes(*image.size):
            image = image.resize(size, self.resampling)
        square = self._square
        if image.size == (square, square):
            return [image]
        corners = ((x, y) for y in range(0, image.height, square) for x in range(0, image.width, square))
        crops = (image.crop((x, y, x + square, y + square)) for x, y in corners)
        return [*crops, image.resize((square, square), self.resampling)]

    @property
    def _square(self) -> int:
        return math.isqrt(self.max_tokens) * self.side

    def _sizes(self, width: int, height: int) -> list[tuple[int, int]]:
        """Return the size after scaling, and the size after stretching to whole squares."""

        def with_longer_side(pixels: int, width: int, height: int) -> tuple[int, int]:
            ratio = width / height
            return (pixels, int(pixels / ratio)) if width >= height else (int(pixels * ratio), pixels)

        def whole(pixels: int) -> int:
            return max(math.ceil(pixels / self._square), 1) * self._square

        width, height = (max(x + x % 2, 1) for x in with_longer_side(self.longest_edge, width, height))
        wide, high = with_longer_side(whole(max(width, height)), width, height)
        return [(width, height), (whole(wide), whole(high))]
