"""The facts about an adapter from which kernels choose their forms and their tiles."""

from dataclasses import dataclass, field

from ringlet.config import KernelConfig

WORKGROUP_MEMORY = 32 << 10  # bytes; Metal, Vulkan's desktop drivers and DirectX 12 all offer this much
MAX_GRID = 65535  # workgroups along one axis of a dispatch


@dataclass(frozen=True)
class Device:
    name: str
    api: str  # Metal, Vulkan or D3D12
    driver: str
    is_discrete: bool
    is_software: bool
    features: frozenset[str]  # those of `config.WEBGPU_FEATURES` that the adapter has
    max_threads: int  # in a workgroup
    max_bindings: int  # storage buffers of one kernel
    max_binding_bytes: int
    max_buffer_bytes: int
    submission_operations: float  # the work after which commands are submitted, because of the watchdog
    config: KernelConfig = field(default_factory=KernelConfig)

    def uses(self, feature: str) -> bool:
        return feature in self.features - self.config.webgpu_disable
