import os
import re
import subprocess
import sys
from unittest.mock import patch

import pytest

from ringlet.backends.common.targets import TARGETS
from ringlet.check.cases import CASES

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def own_variables():
    """`--as` sets one for the rest of its process."""
    with patch.dict(os.environ):
        yield


def test_a_report_names_the_kernels_and_counts_the_cases(ringlet):
    done = ringlet("check", "GEMV q4_0", "sigmoid gate")
    assert done.status == 0
    assert re.search(r"^ok +gemv Q4_0 .* elementwise, packed_gemv$", done.out, re.MULTILINE)
    assert done.out.endswith("\n2 passed, 0 failed, 0 skipped\n")


def test_the_cpu_is_served_by_its_own_kernels(ringlet):
    assert re.search(
        r"ok +sigmoid gate .* elementwise_rows", ringlet("check", "sigmoid gate", "--device", "cpu").out
    )


@pytest.mark.parametrize(
    ("spoilt", "remark"), [({"tolerance": 1e-12}, "of 1e-12"), ({"widths": []}, "TypeError")]
)
def test_a_miss_or_an_error_fails_the_check_but_not_the_other_cases(ringlet, monkeypatch, spoilt, remark):
    for name, value in spoilt.items():
        monkeypatch.setattr(CASES["sigmoid gate"], name, value)
    done = ringlet("check", "sigmoid gate", "embed F32")
    assert done.status == 1 and "1 passed, 1 failed" in done.out
    assert re.search(f"FAIL +sigmoid gate .*{remark}", done.out)


def test_mutation_fails_a_case_that_cannot_notice(ringlet, monkeypatch):
    done = ringlet("check", "sigmoid gate", "--mutate")
    assert done.status == 0 and re.search(r"^elementwise +1 +1$", done.out, re.MULTILINE)
    monkeypatch.setattr(CASES["sigmoid gate"], "tolerance", 10)
    done = ringlet("check", "sigmoid gate", "--mutate")
    assert done.status == 1 and "does not notice elementwise" in done.out


@pytest.mark.targets
def test_targets_are_compiled_and_a_kernel_that_does_not_fit_fails(ringlet, monkeypatch):
    monkeypatch.setitem(TARGETS, "gfx1100", TARGETS["gfx1100"]._replace(shared_memory=1024))
    done = ringlet("check", "gemm Q4_0", "--targets", "--as", "gfx1100")
    assert done.status == 1
    assert re.search(r"FAIL +gfx1100 +gemm .* v_wmma\n.*bytes of shared memory, of 1024", done.out)


@pytest.mark.targets
def test_an_imitation_gets_the_portable_fallbacks_and_never_the_cached_ptx():
    script = """
from ringlet.backends.common.targets import TARGETS
from ringlet.check import compiling
job = compiling.Job(*compiling.pretend(TARGETS["sm_90"]), ["gemv Q4_0"])
print(*(fault for build in compiling._do(job) for fault in build.faults))
"""

    def faults(imitated):
        variables = os.environ | {"TRITON_INTERPRET": "0", "RINGLET_IMITATE": imitated}
        return subprocess.check_output([sys.executable, "-c", script], env=variables, text=True).strip()

    assert faults("") == ""
    assert "without dp4a" in faults("gfx942")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["no such case"], "No case has 'no such case'"),
        (["--as", "sm_60"], "no target 'sm_60'"),
        (["--targets", "--mutate"], "nothing to mutate"),
        (["--quick"], "--quick works only with --targets"),
        (["--as", "sm_75", "--device", "cpu"], "is for Triton's kernels"),
    ],
)
def test_refusals(ringlet, arguments, complaint):
    assert complaint in ringlet("check", *arguments).complaint
