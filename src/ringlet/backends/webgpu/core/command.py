"""What the queue records."""

from typing import Any, NamedTuple


class Command(NamedTuple):
    """One dispatch: wgpu's handles, the grid of workgroups, and an estimate of its work."""

    pipeline: Any
    bind_group: Any
    x: int
    y: int
    z: int
    operations: float
