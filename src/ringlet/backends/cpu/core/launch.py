"""A kernel bound to its arguments, in the form that native threads can launch."""

from typing import Any

from ringlet.backends.cpu.core.arguments import pack_arguments
from ringlet.backends.cpu.core.context import Device
from ringlet.backends.cpu.core.kernel import Function, Variant
from ringlet.backends.cpu.core.threads import LaunchTable


class CpuLaunch:
    def __init__(
        self, kernel: Function, tasks: int, device: Device, *args: Any, scratch: int = 0, streams: Any = None
    ) -> None:
        """`streams` are weights `[tiles, ...]` that the tasks divide evenly, for idle threads to prefetch."""
        self.name, self.tasks, self.threads = kernel.name, tasks, device.processors
        self.args, self.scratch, self.streams = args, scratch, streams
        described, self.packed = pack_arguments(args)
        self.variant = Variant(kernel, described)

    def __call__(self) -> None:
        LaunchTable([self]).run()
