"""The Triton kernels compile without a GPU, and their code has none of the known faults."""

from types import SimpleNamespace

import pytest

from ringlet.backends.common.targets import TARGETS, nearest_target
from ringlet.backends.triton.backend import TritonBackend
from ringlet.check.cases import CASES
from ringlet.check.compiling import compile_for, find_faults
from ringlet.quant import TYPES
from tests.support.kernels import KERNELS

pytest.importorskip("triton")

ON_MATRIX_CORES = {
    "gemm",
    "grouped_gemm",
    "int8_gemm",
    "int8_wgmma",
    "dense_int8_gemm",
    "rotate_and_round",
    "attend_prefill",
    "attend_decode",
    "attend_short",
    "attend_listed",
    "solve_chunks",
    "scan_chunks",
    "selective_scan_chunks",
    "attend_latent_split",
    "attend_latent_prefill",
    "batched_gemm",
}


def test_the_matmuls_compile_for_sm_90():
    """This is the sample that `make test` compiles."""
    builds = compile_for([TARGETS["sm_90"]], ["gemv Q2_0", "gemm Q2_0"], quick=True)
    assert [build for build in builds if build.faults] == []
    on_matrix_cores = {build.kernel: build.on_matrix_cores for build in builds}
    assert (on_matrix_cores["packed_gemv"], on_matrix_cores["gemm"]) == (False, True)


@pytest.mark.targets
@pytest.mark.parametrize("target", ["sm_75", "gfx942", "gfx1100"])
def test_every_kernel_compiles_for_the_other_kinds_of_card(target):
    """This is the sample of `ringlet check --targets --quick` that CI compiles."""
    builds = compile_for([TARGETS[target]], list(CASES), quick=True)
    assert len(builds) > 20 and [build for build in builds if build.faults] == []


@pytest.mark.targets
@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_every_kernel_compiles_for_sm_90(quick):
    """No fault means, among other things, that gemm waits for every wgmma."""
    names = [name for name, case in CASES.items() if not case.gpu_only and not name.endswith("bf16")]
    names = [name for name in names if not CASES[name].repeats or name.startswith(("gemv", "gemm"))]
    builds = compile_for([TARGETS["sm_90"]], names, quick=quick)
    assert {build.kernel for build in builds} == KERNELS
    assert [build for build in builds if build.faults] == []
    assert {build.kernel for build in builds if build.on_matrix_cores} == ON_MATRIX_CORES
    for build in (build for build in builds if build.kernel == "packed_gemv"):
        shares_a_grid = any(kind.grid and build.case == f"gemv {name}" for name, kind in TYPES.items())
        assert build.barriers == shares_a_grid, build.case


@pytest.mark.targets
def test_a_large_gemv_and_its_prefetch_compile_for_sm_90():
    builds = compile_for(
        [TARGETS["sm_90"]], ["warm norm, which prefetches", "warm PTQ1_0, teams", "warm Q6_K, teams"]
    )
    assert {"horizontally_fused", "packed_gemv"} <= {build.kernel for build in builds}
    assert [build for build in builds if build.faults or build.spills] == []


@pytest.mark.targets
@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_75", "gfx942", "gfx1100"])
def test_each_coding_compiles_for_the_other_kinds_of_card(target):
    types = "IQ4_XS", "IQ2_S", "PTQ1_0", "Q5_1", "MXFP4"
    builds = compile_for([TARGETS[target]], [f"warm {t}, {n} tokens" for t in types for n in (1, 128)])
    assert builds and [build for build in builds if build.faults] == []


@pytest.mark.targets
@pytest.mark.parametrize("target", ["gfx1100", pytest.param("gfx1201", marks=pytest.mark.exhaustive)])
def test_attention_spills_no_registers_on_a_radeon(target):
    cases = ["attention, qwen35", "attention, short chunks", "attention, q8_0 keys, q5_1 values"]
    cases += ["attention, 16 heads of 512", "latent attention, rank 512", "attention, f32 keys, f16 values"]
    builds = compile_for([TARGETS[target]], cases)
    assert builds and [build for build in builds if build.spills] == []


def test_a_radeon_with_turings_choices_gets_none_of_nvidias_options():
    launches = CASES["add + norm into matmuls, 1"].launches(TritonBackend.absent(nearest_target("gfx1030")))
    assert launches and not any({"maxnreg", "launch_pdl"} & {*launch.options} for launch in launches)


def faults(name="gemm", target="sm_90", ptx="wgmma.mma_async", shared=0, grid=(1,), **options):
    launch = SimpleNamespace(name=name, grid=grid, options=options)
    ttir = "%1 = tt.dot %a, %b, %c : tensor<64x64xf16> * tensor<64x16xf16> -> tensor<64x16xf32>"
    kernel = SimpleNamespace(asm={"ptx": ptx, "ttir": ttir}, metadata=SimpleNamespace(shared=shared))
    return " ".join(find_faults(launch, kernel, TARGETS[target]))


def test_each_kind_of_fault_is_found():
    assert faults(ptx="wgmma.mma_async wgmma.wait_group.sync.aligned 0;", grid=(1 << 20, 65535)) == ""
    assert "wgmma reading" in faults(ptx="wgmma.mma_async wgmma.wait_group.sync.aligned 1;")
    assert "shared memory" in faults(target="sm_86", ptx="mma.sync", shared=100 << 10)
    assert "without mma" in faults(ptx="fma.rn.f32")
    assert "bf16" in faults(target="sm_75", ptx="cvt.rn.bf16.f32")
    assert "dp4a" in faults("dp4a_gemm", "sm_75", ".entry dp4a_gemm")
    assert "grid" in faults(grid=(1, 65536))
    assert "never awaits" in faults(launch_pdl=True)
    assert "shared memory" in faults("packed_gemv", ptx="mma bar.sync dp4a.u32")
    assert faults("packed_gemv", ptx="mma .b32 table[512] bar.sync dp4a.u32 bar.sync") == ""
    assert "v_dot4" in faults("packed_gemv", "gfx1100", "v_wmma v_dot4_i32_iu8 v1, v2, v3, v1 neg_lo:[1,1,0]")
    early, late = "griddepcontrol.launch_dependents;", "griddepcontrol.wait;"
    assert "routes" in faults("moe_gate_up_gemv", ptx=f"mma {early} {late}")
    assert faults("moe_gate_up_gemv", ptx=f"mma {late} {early}") == ""
