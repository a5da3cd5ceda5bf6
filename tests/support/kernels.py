"""The name of every kernel that the package launches, read from its source."""

import re
from pathlib import Path

import pytest

import ringlet.ops
from ringlet.check.cases import CASES

KERNELS = {
    name
    for path in Path(ringlet.ops.__file__).parent.rglob("*.py")
    for name in re.findall(r"(?<!class )KernelLaunch\(\s*(\w+)", path.read_text(encoding="utf-8"))
}


def each_case(*, on_gpu=False):
    """Without a GPU, the cases that only repeat others on another type are left to `make targets`."""
    cases = [
        pytest.param(name, marks=[pytest.mark.targets] * (case.repeats and not on_gpu))
        for name, case in CASES.items()
        if on_gpu or not case.gpu_only
    ]
    return pytest.mark.parametrize("name", cases)
