"""The tiles of the matmuls, as pure functions of the shapes."""

from typing import NamedTuple

from ringlet.backends.webgpu.core.context import ceil_div, power_of_two
from ringlet.backends.webgpu.core.device import Device

GEMV_TOKENS = 8  # the most tokens that share one reading of the weights


class GemvTile(NamedTuple):
    """The fields are the constants of `gemv.wgsl`."""

    THREADS: int
    LANES: int
    UNROLL: int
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
    tiles = ceil_div(quads, 32) * ceil_div(tokens, 64)
    return tokens <= GEMV_TOKENS or (device.is_discrete and tiles < 64 and device.config.matmul != "packed")


def gemv_tile(device: Device, quads: int, units: int, tokens: int) -> GemvTile:
    """Give a quad more threads if the matrix has too few quads to fill the GPU."""
    threads = 1 << (17 if device.is_discrete else 14)
    lanes = min(max(power_of_two(threads // quads + 1), 32), 128, max(power_of_two(units) // 2, 4))
    return GemvTile(128, lanes, 2 if tokens == 1 else 1, min(power_of_two(tokens), GEMV_TOKENS))


def gemm_tile(quads: int, items: int, *, int8: bool) -> GemmTile:
    """`items` is the number that a slab can expect."""
    return GemmTile(32, 64 if items > 32 else 32, 1, 8, 2 if int8 else 1)
