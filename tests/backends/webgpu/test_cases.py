"""The cases of `ringlet check` on WebGPU, under guards against the faults that a software driver forgives."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from jinja2 import ChoiceLoader, DictLoader

from ringlet.backends.reference.backend import REFERENCE
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Array
from ringlet.backends.webgpu.core.source import TEMPLATES
from ringlet.backends.webgpu.discovery import TRIAL
from ringlet.backends.webgpu.matmul import weights
from ringlet.check.cases import CASES, select
from ringlet.check.harness.case import CallCase
from ringlet.check.trial import attempt, mutate
from ringlet.config import WEBGPU_FEATURES
from ringlet.errors import DeviceError
from ringlet.graph.ops.expert_cache import CachedRoute
from ringlet.quant import DType
from tests.support.engines import configured
from tests.support.kernels import EXHAUSTIVE
from tests.support.webgpu import guarding

SERVED = [
    name
    for name, case in CASES.items()
    if not (case.gpu_only or case.offloads or (isinstance(case, CallCase) and case.is_public))
]
# Between them these run every kernel. The keys are the features that are switched off.
SAMPLE = {
    (): {
        "gemv Q6_K", "gemm Q4_K", "embed Q2_0", "add + norm into matmuls, 1", "add + layer norm", "gelu",
        "head norm + swiglu + regroup, 1", "experts, sigmoid router with groups", "streams, gate", "sample",
        "attention, q5_0 keys, q4_1 values", "indexer", "delta, between slots", "shift",
        "selective scan, state in fp32", "M-RoPE, pictures seen whole", "add pictures",
    },
    ("int8",): {"gemm Q2_0"},
    WEBGPU_FEATURES: {"gemv Q4_K", "swiglu + hadamard 1024"},
}  # fmt: skip
MUTATED = {
    "experts, down": {"route", "elementwise", "dp4a_gemv", "mix"},
    "rope, adjacent pairs": {"append"},
}


def each_case_and_set_of_features():
    for disabled in (), WEBGPU_FEATURES, *zip(WEBGPU_FEATURES):
        for name in SERVED:
            marks = () if name in SAMPLE.get(disabled, ()) else EXHAUSTIVE
            yield pytest.param(name, disabled, marks=marks, id=" without ".join([name, *disabled]))


def test_every_op_has_a_lowering():
    """Only a back end that offloads experts by itself is given a cache of them."""
    assert set(REFERENCE.lowerings.entries) - set(lowers.entries) == {CachedRoute}


def test_the_sample_and_an_adapters_trial_name_cases():
    assert set().union(*SAMPLE.values(), select(TRIAL)) <= set(SERVED)


@pytest.mark.parametrize(("name", "disabled"), [*each_case_and_set_of_features()])
def test_kernels_serve_and_agree_with_float64(name, disabled, webgpu_backend):
    with guarding(configured(webgpu_backend, webgpu_disable=frozenset(disabled))) as backend:
        outcome = attempt(CASES[name], backend)
    assert outcome.passed and outcome.kernels, outcome


@pytest.mark.parametrize("name", MUTATED)
def test_doubling_any_of_a_cases_kernels_fails_it(name, webgpu_backend):
    verdicts = {kernel: outcome.passed for kernel, outcome in mutate(CASES[name], webgpu_backend)}
    assert verdicts == {None: True} | dict.fromkeys(MUTATED[name], False)


@pytest.mark.parametrize("name", ["gemv Q4_0", "embed Q4_0", "gemm, tiles capped at 96", "experts, down"])
def test_a_matrix_in_shards_and_work_in_short_dispatches(name, webgpu_backend, monkeypatch):
    monkeypatch.setattr(weights, "MAX_SHARD_BYTES", 1 << 14 if "experts" in name else 1300)
    with guarding(webgpu_backend.with_device(submission_operations=4e4)) as backend:
        assert attempt(CASES[name], backend).passed


def test_a_linked_program_replays(webgpu_backend, monkeypatch):
    """Each run adds its input to the state once more, so one that is lost or repeated shows."""
    monkeypatch.setattr("ringlet.backends.webgpu.backend.MIN_REPLAYED", 1)
    case, backend = replace(CASES["delta, state in fp32"], replays=3), webgpu_backend
    replayed, eager = (case.run(backend, eagerly=eagerly) for eagerly in (False, True))
    assert torch.equal(replayed, eager) and not torch.equal(eager[1], eager[2])


def run_source(backend, source, monkeypatch):
    name = str(hash(source))
    monkeypatch.setattr(
        TEMPLATES, "loader", ChoiceLoader([DictLoader({f"{name}.wgsl": source}), TEMPLATES.loader])
    )
    out = backend.alloc((32,), DType.F32)
    backend.launch(name, [1], THREADS=32, out=Array(out))()
    return backend.download(out)()


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("out[lane] = 1.0;", None),
        ("out[lane + 1u] = 1.0;", "out of bounds"),
        ("if lane < 16u { workgroupBarrier(); } else { workgroupBarrier(); }", "divergent"),
        ("if lane % 2u == 0u { out[lane] = f32(subgroupShuffleXor(lane, 1u)); }", "divergent"),
    ],
)
def test_the_guards_notice_faults(body, fault, webgpu_backend, monkeypatch):
    if not webgpu_backend.device.is_software:
        pytest.skip("A GPU may hang on these kernels.")
    with (
        pytest.raises(AssertionError, match=fault) if fault else nullcontext(),
        guarding(webgpu_backend) as backend,
    ):
        run_source(backend, f"fn main() {{ {body} }}", monkeypatch)


def test_workgroup_memory_is_poisoned_and_limited(webgpu_backend, monkeypatch):
    source = "var<workgroup> a: array<f32, %d>; fn main() { out[lane] = a[lane]; }"
    with guarding(webgpu_backend) as backend:
        assert np.isnan(run_source(backend, source % 32, monkeypatch)).all()
    with pytest.raises(DeviceError, match="workgroup memory"):
        run_source(webgpu_backend, source % 8193, monkeypatch)
