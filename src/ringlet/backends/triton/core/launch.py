"""A Triton kernel, or a call of the BLAS library, bound to its arguments."""

import math
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.cache import check_cached_files, stabilize_keys

# To save registers, `ptxas` delays each load until just before its use, so a short kernel waits for memory
# several times. Given this `maxnreg`, it spends the registers and issues the loads together.
EAGER_REGISTERS = 128

check_cached_files()
stabilize_keys()


class KernelLaunch:
    forms: Mapping[int, "KernelLaunch"] = {}  # the same work as `horizontal.py` can fuse it, by its warps
    is_compiled = False  # set by `compile_all`

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], device: Device, *args: Any, maxnreg: int | None = None,
        **options: Any,
    ) -> None:  # fmt: skip
        self.kernel, self.grid, self.args = kernel, grid, args
        # Triton 3.9 warns unless told whether to fuse a multiply and an add, and later ones will not.
        self.options = {"enable_fp_fusion": True, **options}
        if device.overlaps_launches:  # Only such cards were measured, and Triton has no `maxnreg` for AMD.
            self.options |= {"launch_pdl": True, "maxnreg": maxnreg}

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    def fusable(self, *forms: "KernelLaunch") -> Self:
        """Offer this launch, or other `forms` of it, for horizontal fusion. One form must have a single warp.

        The grid must have one axis, and the kernel's last parameter must be `FIRST = 0`, its first program.
        """
        by_warps = {form.options["num_warps"]: copy(form) for form in forms or [self]}
        if 1 in by_warps and math.prod(self.grid) == self.grid[0]:
            self.forms = by_warps
        return self

    def __call__(self) -> None:
        self.kernel[self.grid](*self.args, **self.options)

    def compile(self) -> Any:
        return self.kernel.run(*self.args, grid=self.grid, warmup=True, **self.options)


class BlasLaunch:
    """Computes `out = a @ b` for fp16 operands, accumulating in fp32. The rows of `out` may be strided."""

    name = "blas"

    def __init__(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        self.args = a, b, out

    def __call__(self) -> None:
        a, b, out = self.args
        if out.is_cuda:
            torch.mm(a, b, out_dtype=torch.float32, out=out)
        else:  # The interpreter runs on a CPU, where PyTorch has no mixed-precision matmul.
            torch.mm(a.float(), b.float(), out=out)


def start_blas(launches: Iterable[Launch], place: torch.device) -> None:
    """Create the BLAS handle and workspace for this thread and stream, which graph capture cannot do."""
    if any(isinstance(launch, BlasLaunch) for launch in launches):
        zeros = torch.zeros(64, 64, dtype=torch.float16, device=place)
        BlasLaunch(zeros, zeros.T, zeros.float())()
