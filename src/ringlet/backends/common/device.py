"""The facts about a device from which kernels choose their tiles."""

from dataclasses import dataclass, field, replace

import torch

from ringlet.backends.common.targets import TARGETS, Target
from ringlet.config import KernelConfig


@dataclass(frozen=True)
class Device:
    place: torch.device
    name: str
    processors: int = 1  # streaming multiprocessors, or threads
    shared_memory: int = 0  # bytes that one program may use
    overlaps_launches: bool = False  # programmatic dependent launch (PDL)
    target: Target = TARGETS["sm_90"]  # the architecture whose choices the Triton kernels take
    config: KernelConfig = field(default_factory=KernelConfig)

    def imitating(self, target: Target) -> "Device":
        """Return this device, held to another card's choices and limits."""
        name, shared = f"{self.name} as {target.name}", min(self.shared_memory, target.shared_memory)
        overlaps = self.overlaps_launches and target.capability >= 90
        return replace(self, name=name, shared_memory=shared, overlaps_launches=overlaps, target=target)


HOST = Device(torch.device("cpu"), "CPU")
