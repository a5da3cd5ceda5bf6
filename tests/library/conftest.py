import pytest
import torch

from ringlet.device import standing_in


@pytest.fixture
def kernel_place(model_device):
    """Where to put tensors so that the Triton kernels serve them."""
    with standing_in(model_device):
        yield model_device.place


@pytest.fixture(params=["cpu", "kernels"])
def place(request):
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("kernel_place")
