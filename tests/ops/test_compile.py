import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ringlet.ops


def test_every_kernel_compiles_for_sm_90():
    pytest.importorskip("triton")
    from tests.support.target import H100

    done = subprocess.run(
        [sys.executable, "-m", "tests.ops.compile_for_h100"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)

    source = "".join(
        path.read_text(encoding="utf-8") for path in Path(ringlet.ops.__file__).parent.rglob("*.py")
    )
    assert {kernel["name"] for kernel in kernels} == set(
        re.findall(r"(?<!class )KernelLaunch\(\s*(\w+)", source)
    )
    for kernel in kernels:
        assert kernel["shared_memory"] <= H100.shared_memory, kernel
        assert "griddepcontrol.wait" in kernel["instructions"], kernel
        if kernel["name"] == "packed_gemv":
            assert "dp4a" in kernel["instructions"] and kernel["barriers"] <= 3, kernel  # the final sum's
        if kernel["name"] in ("gemm", "attend_prefill", "attend_decode", "solve_chunks", "scan_chunks"):
            assert "mma" in kernel["instructions"], kernel
