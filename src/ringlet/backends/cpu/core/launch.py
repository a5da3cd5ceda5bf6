"""A Numba kernel bound to its arguments, in the form that native threads can launch."""

from typing import Any

import numpy as np

from ringlet.backends.common.device import Device
from ringlet.backends.cpu.core.kernel import describe, flatten_arguments
from ringlet.backends.cpu.core.threads import LaunchTable


class CpuLaunch:
    def __init__(self, kernel: Any, tasks: int, device: Device, *args: Any, scratch: int = 0) -> None:
        self.kernel, self.tasks, self.threads = kernel, tasks, device.processors
        self.args, self.scratch = args, scratch
        self.variant = kernel, describe(args)
        self.packed = np.array(list(flatten_arguments(args, device)), np.int64)

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    def __call__(self) -> None:
        LaunchTable([self]).run()
