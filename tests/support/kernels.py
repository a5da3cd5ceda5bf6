"""The names of the Triton kernels, read from the source, and the sample of cases that `make test` runs."""

import re
from pathlib import Path

import pytest

import ringlet.backends.triton
from ringlet.check.cases import CASES

EXHAUSTIVE = pytest.mark.targets, pytest.mark.exhaustive
LAUNCHED = re.compile(r"(?:(?<!class )KernelLaunch|super\(\)\.__init__)\(\s*(\w+),")
KERNELS = {
    name
    for path in Path(ringlet.backends.triton.__file__).parent.rglob("*.py")
    for name in LAUNCHED.findall(path.read_text(encoding="utf-8"))
} - {"prefetch_rows"}  # It writes nothing, and runs only inside `horizontally_fused`.


def each_case(*, on_gpu=False, offloads=False, slow=()):
    """Parametrize by case. Without a GPU, the `slow` ones and those that repeat others are in `targets`."""
    assert set(slow) <= set(CASES)
    cases = [
        pytest.param(name, marks=[] if on_gpu else _marks(case.repeats, name in slow))
        for name, case in CASES.items()
        if (on_gpu or not case.gpu_only) and (offloads or not case.offloads)
    ]
    return pytest.mark.parametrize("name", cases)


def _marks(repeats: bool, slow: bool) -> list:
    return [pytest.mark.targets] * (repeats or slow) + [pytest.mark.exhaustive] * repeats
