import re

import pytest

from benchmarks import synth_gguf


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("explain") / "model.gguf"
    synth_gguf.write(path, synth_gguf.SHAPES["qwen35-tiny"], "Q2_0", 256, seed=0)
    return path


def lines(done):
    assert done.status == 0
    return [" ".join(line.split()) for line in done.out.splitlines()]


def test_launches_fusions_and_memory(ringlet, path):
    pytest.importorskip("triton")
    said = lines(ringlet("explain", path, "--as", "sm_75", "--tokens", 50, "-c", 6400))
    assert "4 x matmul Q2_0 [1024, 256] unpack_rows, blas, rescale_tokens" in said
    assert "add_into_norm 7 ops fewer" in said
    assert "1 x hadamard 256 it follows Embed, which cannot rotate or round its result" in said
    assert "1.0 MB scratch weights unpacked for BLAS, or experts' products" in said
    *parts, total = (float(size[1]) for line in said if (size := re.match(r"([0-9.]+) MB", line)))
    assert total == pytest.approx(sum(parts), abs=0.3)


@pytest.mark.parametrize("flag", ["--cpu-moe", "-cmoe"])
def test_cpu_moe_keeps_all_experts_on_the_host(ringlet, tmp_path, flag):
    pytest.importorskip("triton")
    synth_gguf.write(path := tmp_path / "moe.gguf", synth_gguf.SHAPES["qwen35moe-tiny"], "Q8_0", 0, seed=0)
    said = lines(ringlet("explain", path, "--device", "cpu", "--as", "sm_90", "--tokens", 1, flag))
    assert any(line.startswith("4 x experts, offloaded to the CPU") for line in said)


def test_a_split_is_explained_stage_by_stage(ringlet, path):
    pytest.importorskip("triton")
    said = lines(ringlet("explain", path, "--device", "cpu", "--as", "sm_90", "-ngl", 1))
    assert [line for line in said if line.startswith("Memory")] == [
        "Memory on the CPU (3 of 4 layers)",
        "Memory on the CPU as sm_90 (1 of 4 layers)",
    ]
    assert {
        "3 x DeltaRule compute_gates, convolve_heads, delta_strips",
        "1 x Attention rope_and_append, attend_decode, merge_splits",
    } < {*said}


def test_a_rule_that_is_switched_off(ringlet, path, monkeypatch):
    monkeypatch.setattr("ringlet.config._from_variables", lambda: {"no_fuse": frozenset({"add_into_norm"})})
    said = lines(ringlet("explain", path, "--device", "cpu"))
    assert "add_into_norm switched off" in said
    assert "4 x swiglu -> hadamard 256 + packed operand elementwise_rows" in said
    assert any(line.endswith("add_into_norm is switched off") for line in said)


def test_a_context_that_does_not_fit_is_explained_too(ringlet, path):
    assert lines(ringlet("explain", path, "--device", "cpu", "-c", 10**12))[-1].startswith(
        "Too little memory"
    )
