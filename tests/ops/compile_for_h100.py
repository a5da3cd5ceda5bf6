"""Compiles every case's launches for sm_90, and prints what each became. It needs no GPU."""

import json

import torch

from ringlet.ops.kernel import compile_all
from tests.ops.cases import CASES
from tests.support.sampling import make_sampler
from tests.support.target import pretend_h100


def describe(launch):
    kernel = launch.compile()
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared_memory": kernel.metadata.shared,
        "barriers": ptx.count("bar.sync"),
        "instructions": [name for name in ("dp4a", "mma", "griddepcontrol.wait") if name in ptx],
    }


if __name__ == "__main__":
    device = pretend_h100()
    launches = [
        launch for case in CASES.values() for _, bound in case.bind(device) for launch in bound.launches
    ]
    launches += make_sampler(device, torch.zeros(2, 248320)).bind()
    compile_all(launches)
    print(json.dumps([describe(launch) for launch in launches]))
