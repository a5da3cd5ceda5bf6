import torch
from torch import Tensor


def solve(a: Tensor, b: Tensor, unit_diagonal: bool) -> Tensor:
    x: Tensor = torch.linalg.solve_triangular(a.float(), b.float(), upper=False, unitriangular=unit_diagonal)
    return x
