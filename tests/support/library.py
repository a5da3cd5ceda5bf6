"""What the tests of the public functions share."""

import pytest
import torch

from tests.support.graphs import normal

TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}

every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def exact(x):
    return x.detach().to("cpu", torch.float64)


def error(actual, expected):
    """Relative, over the whole tensor. NaN fails every comparison."""
    assert actual.shape == expected.shape
    return float((exact(actual) - exact(expected)).norm() / exact(expected).norm())


def sylvester(x, block):
    """The unscaled transform, as a Kronecker product of two explicit matrices."""

    def matrix(size):
        h = torch.ones(1, 1, dtype=x.dtype)
        while len(h) < size:
            h = torch.cat([torch.cat([h, h], 1), torch.cat([h, -h], 1)])
        return h

    inner = min(block, 128)
    return (matrix(block // inner) @ x.reshape(-1, block // inner, inner) @ matrix(inner)).view(x.shape)


def random_signs(width):
    return normal(width, seed=7).sign()
