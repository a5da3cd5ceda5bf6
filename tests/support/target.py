"""Lets Triton compile for an H100 on a machine that has none."""

import dataclasses

import triton
from triton.backends.compiler import GPUTarget

from ringlet.device import CPU

H100 = dataclasses.replace(
    CPU, name="H100", kernels="triton", processors=132, shared_memory=232448, overlaps_launches=True
)


class OfflineDriver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def pretend_h100():
    triton.runtime.driver.set_active(OfflineDriver())
    return H100
