"""What every rank works out for itself: its device, and the same plan."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch

from ringlet.device import Device, pick_device
from ringlet.engine.plan import Plan
from ringlet.host import count_cores
from ringlet.settings import read_settings
from ringlet.weights import WeightFile


class Member(NamedTuple):
    name: str
    home: str  # ranks with the same one share a memory
    is_gpu: bool
    free_bytes: int
    file_bytes: int

    @classmethod
    def of(cls, device: Device, file: WeightFile) -> Self:
        card = torch.cuda.get_device_properties(device.place).uuid if device.is_gpu else ""
        nbytes = sum(file.packed(name).nbytes for name in file.shapes)
        return cls(device.name, f"{socket.gethostname()} {card}", device.is_gpu, device.free_memory(), nbytes)


def own_device(name: str, settings: Mapping[str, Any], rank: int, size: int) -> Device:
    """The ranks of a machine take its GPUs in turn, and share its cores."""
    rank, size = int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))
    chosen = read_settings({**settings, "spec_type": "none", "n_cpu_moe": 0})
    chosen = replace(chosen, threads=chosen.threads or max(count_cores() // size, 1))
    device = pick_device(name, chosen)
    if device.is_gpu and ":" not in name:
        return pick_device(f"cuda:{rank % torch.cuda.device_count()}", chosen)
    return device


def plan_of(file: WeightFile, device: Device, context: int | None, layers: Sequence[int]) -> Plan:
    """`layers` are those of ranks 1 and up. This rank's device stands in for the others."""
    return Plan(file, device, ahead=[(device, count) for count in layers], context=context)
