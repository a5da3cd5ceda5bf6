import pytest
import torch

from ringlet import ops
from ringlet.check.harness.inputs import lower_triangular, normal
from tests.support.library import TOLERANCES, error, every_dtype, exact


def expected(a, b, unit=False):
    return torch.linalg.solve_triangular(exact(a), exact(b), upper=False, unitriangular=unit)


@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("n, k", [(1, 1), (7, 3), (16, 16), (33, 65), (63, 1), (64, 64), (64, 300), (65, 2)])
def test_values_owe_nothing_to_the_other_triangle(n, k, unit, place):
    a, b = lower_triangular(2, n), normal(2, n, k, seed=1)
    poisoned = a + torch.full_like(a, torch.nan).triu(0 if unit else 1)
    x = ops.solve_tri(poisoned.to(place), b.to(place), unit_diagonal=unit)
    assert error(x, expected(a, b, unit)) < 1e-5


@every_dtype
def test_broadcast_and_transposed_arguments(dtype, place):
    a = lower_triangular(3, 20).to(place, dtype).mT.contiguous().mT
    b = normal(2, 1, 10, 20).to(place, dtype).mT[..., ::2]
    x = ops.solve_tri(a, b)
    assert x.dtype == dtype and error(x, expected(a, b)) < TOLERANCES[dtype]


def test_ones_under_the_diagonal(place):
    """Powers of this matrix reach 1e18, so an inverse by a power series would lose every digit."""
    a, b = torch.ones(64, 64, device=place), normal(64, 8).to(place)
    assert error(ops.solve_tri(a, b), expected(a, b)) < 1e-5


def test_many_columns_need_no_blas(kernel_place, monkeypatch):
    a, b = lower_triangular(1, 64).to(kernel_place), normal(1, 64, 257).to(kernel_place)
    wanted = expected(a, b)
    monkeypatch.delattr(torch.linalg, "solve_triangular")
    assert error(ops.solve_tri(a, b), wanted) < 1e-5
