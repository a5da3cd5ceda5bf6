"""A Triton driver for a process that only compiles. Importing this module does not import Triton."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class OfflineDriver:
    """The part of a Triton driver that compiling needs, with no GPU behind it."""

    backend: str
    arch: int | str
    lanes: int

    @classmethod
    def like_active(cls) -> Self:
        import triton

        target = triton.runtime.driver.active.get_current_target()
        return cls(target.backend, target.arch, target.warp_size)

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget(self.backend, self.arch, self.lanes)

    def get_current_device(self) -> int | str:
        return self.arch  # Triton keys a kernel's binaries by device.

    def get_current_stream(self, device: object) -> int:
        return 0
