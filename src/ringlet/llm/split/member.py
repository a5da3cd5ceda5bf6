"""What every rank works out for itself: its back end, and the plan that all ranks share."""

import os
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from ringlet.backends.base import Backend
from ringlet.backends.registry import open_backend_for_rank
from ringlet.config import EngineConfig
from ringlet.engine.planning.plan import Plan
from ringlet.weights import WeightFile


class Member(NamedTuple):
    name: str
    home: str  # Ranks with the same home share one memory.
    has_own_memory: bool
    free_bytes: int
    file_bytes: int

    @classmethod
    def of(cls, backend: Backend, file: WeightFile) -> Self:
        info, nbytes = backend.info, sum(file.packed(name).nbytes for name in file.shapes)
        home = f"{socket.gethostname()} {info.memory_id}"
        return cls(info.name, home, not info.shares_host_memory, backend.free_memory(), nbytes)


def for_split(arguments: Mapping[str, object]) -> EngineConfig:
    """Parse the user's arguments on this rank, with speculative decoding and expert offload off."""
    return EngineConfig.parse(**{**arguments, "spec_type": "none", "n_cpu_moe": 0, "override_tensor": None})


def own_backend(config: EngineConfig, rank: int, size: int) -> Backend:
    rank, size = int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))
    return open_backend_for_rank(config, rank, size)


def plan_of(file: WeightFile, backend: Backend, config: EngineConfig, layers: Sequence[int]) -> Plan:
    """Plan with `layers[i]` layers on rank `i + 1`. This rank's back end stands in for the others'."""
    return Plan(file, backend, config, ahead=[(backend, count) for count in layers])
