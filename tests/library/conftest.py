import pytest
import torch

from ringlet.backends.registry import standing_in


@pytest.fixture
def kernel_place(model_backend):
    """Where to put tensors so that the Triton kernels serve them."""
    with standing_in(model_backend):
        yield model_backend.device.place


@pytest.fixture(params=["cpu", "kernels"])
def place(request):
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("kernel_place")
