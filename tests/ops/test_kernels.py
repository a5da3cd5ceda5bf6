import pytest

from tests.ops.cases import CASES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter meets the poison


@pytest.mark.parametrize("name", CASES)
def test_kernel_agrees_with_its_reference(name, kernel_device):
    assert CASES[name].error_on(kernel_device) < CASES[name].tolerance


@pytest.mark.parametrize("name", ["add + norm into matmuls, 1", "head norm + swiglu + regroup, 1"])
def test_kernels_also_serve_the_unfused_graph(name, kernel_device):
    assert CASES[name].error_on(kernel_device, rules=()) < CASES[name].tolerance
