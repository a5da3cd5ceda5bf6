"""With a GPU the Triton kernels run on it. Without one they run in Triton's interpreter."""

import os

import pytest
import torch
from hypothesis import settings

from ringlet.check.interpreter import interpreting
from ringlet.device import pick_device
from ringlet.settings import Settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cpu_device():
    """With more threads than tasks divide among evenly."""
    return pick_device("cpu", Settings(threads=3))


@pytest.fixture(scope="session")
def kernel_device():
    if torch.cuda.is_available():
        yield pick_device("cuda")
        return
    pytest.importorskip("triton")
    with interpreting() as device:
        yield device


@pytest.fixture
def model_device(kernel_device, monkeypatch):
    """For larger work. The interpreter pays for each program, so it gets fewer and taller ones."""
    if not kernel_device.is_gpu:
        monkeypatch.setattr("ringlet.ops.packed_matmul.gemv.PACKED_ROWS", 256)
    return kernel_device


def pytest_terminal_summary(terminalreporter):
    """A GPU that PyTorch cannot see would otherwise pass for one that was tested."""
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "Triton's interpreter"
    terminalreporter.write_line(f"Device of the Triton kernels: {where}")
