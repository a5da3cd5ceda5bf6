"""With a GPU the Triton kernels run on it. Without one they run in Triton's interpreter."""

import os

import pytest
import torch
from hypothesis import settings

from ringlet.backends.triton.interpreter import interpreting
from tests.support import shared
from tests.support.engines import backend_for
from tests.support.webgpu import open_webgpu

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    # PyTorch's idle threads spin, which starves the other workers. Child processes read the variable.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_folder(tmp_path_factory):
    """Each xdist worker has its temporary folder inside that of the whole run."""
    own = tmp_path_factory.getbasetemp()
    shared.folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "shared"
    shared.folder.mkdir(exist_ok=True)


@pytest.fixture(autouse=True)
def restore_torch_threads():
    """Benchmarks raise PyTorch's thread count. On busy cores that makes later tests ten times slower."""
    threads = torch.get_num_threads()
    yield
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def cpu_backend():
    """The CPU kernels get three threads, so that most launches' tasks divide unevenly among them."""
    return backend_for("cpu", threads=3)


@pytest.fixture(scope="session")
def webgpu_backend():
    """The machine's best adapter, which without a GPU is Mesa's software driver."""
    return open_webgpu()


@pytest.fixture(scope="session")
def kernel_backend():
    if torch.cuda.is_available():
        yield backend_for("cuda")
        return
    pytest.importorskip("triton")
    with interpreting() as device:
        yield device


@pytest.fixture
def model_backend(kernel_backend, monkeypatch):
    """The back end for whole models. The interpreter pays for each program, so it gets fewer, taller ones."""
    if not kernel_backend.is_cuda:
        monkeypatch.setattr("ringlet.backends.triton.matmul.gemv.PACKED_ROWS", 256)
    return kernel_backend


def pytest_terminal_summary(terminalreporter):
    """Name the device, so that a GPU that PyTorch cannot see is not taken to have been tested."""
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "Triton's interpreter"
    terminalreporter.write_line(f"Device of the Triton kernels: {where}")
