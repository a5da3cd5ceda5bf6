"""The tiles of the matmuls, as pure functions of the shapes."""

from typing import NamedTuple

from ringlet.backends.webgpu.core.context import ceil_div, power_of_two
from ringlet.backends.webgpu.core.device import Device

GEMV_TOKENS = 8  # the most tokens that share one reading of the weights


class GemvTile(NamedTuple):
    """The fields are the constants of `gemv.wgsl`."""

    THREADS: int
    LANES: int
    PIECES: int
    ITEMS: int


class GemmTile(NamedTuple):
    """The fields are the constants of `gemm.wgsl`."""

    QUADS: int
    ITEMS: int
    OWN_QUADS: int
    OWN_ITEMS: int
    STEP: int

    @property
    def threads(self) -> int:
        return self.QUADS // self.OWN_QUADS * self.ITEMS // self.OWN_ITEMS


def takes_gemv(device: Device, quads: int, tokens: int) -> bool:
    """Take it for few tokens, and where the other's tiles would be too few to fill a large GPU."""
    is_sparse = tokens <= 32 or ceil_div(quads, 16) * ceil_div(tokens, 64) < 64
    return tokens <= GEMV_TOKENS or (device.is_discrete and is_sparse and device.config.matmul != "packed")


def gemv_tile(device: Device, quads: int, pieces: int, tokens: int) -> GemvTile:
    """A thread's loads hardly overlap, so a quad gets as many threads as it takes to fill the GPU."""
    items = min(power_of_two(tokens), GEMV_TOKENS)
    wanted = (1 << 20 if device.is_discrete else 1 << 15) // (quads * items**2) + 1
    most = min(512 if quads <= 256 else 128, device.max_threads, max(power_of_two(pieces + 1) // 2, 4))
    lanes = min(max(power_of_two(wanted), 32), most)
    return GemvTile(max(lanes, 128), lanes, pieces, items)


def gemm_tile(quads: int, items: int, *, int8: bool) -> GemmTile:
    """`items` is the number that a slab can expect."""
    if int8:
        return GemmTile(16, 64, 1, 8, 2) if items > 32 else GemmTile(16, 32, 1, 4, 2)
    return GemmTile(32, 64 if items > 32 else 32, 1, 8, 1)
