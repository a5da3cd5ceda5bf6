"""Whole models on WebGPU."""

from types import SimpleNamespace

import psutil
import pytest

from ringlet import host
from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.harness.watch import poisoning
from ringlet.engine.planning.budget import Budget
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.errors import DeviceError
from ringlet.weights import WeightFile
from tests.engine.test_paths import FILES, assert_close_enough, logits_in_steps
from tests.support.engines import configured, logits_of, new_engine, new_placement, new_plan
from tests.support.kernels import EXHAUSTIVE
from tests.support.model_files import (
    DENSE_FILES,
    FAMILIES,
    FLOAT_TOLERANCE,
    MIXTURE_FILES,
    PACKED_MIXTURE,
    PROMPT,
    Converted,
    Synthetic,
    reference_logits,
    relative_error,
)

LLAMA = Synthetic("llama-tiny", "Q4_K_M")
OTHERS = [*DENSE_FILES, *MIXTURE_FILES, *map(Converted, FAMILIES), *(file for file in FILES if file != LLAMA)]


def crowded_logits(path, backend, ahead=()):
    """Run two chunks and two decodes beside other sequences, in poisoned memory."""
    with poisoning():
        runner = ModelRunner(new_plan(WeightFile(path), backend, ahead=ahead), Budget(640, 200, 3, 128))
        return logits_in_steps(runner, [61, 62, 63, 80], crowded=True)


@pytest.mark.parametrize("file", [pytest.param(file, marks=EXHAUSTIVE) for file in (LLAMA, *OTHERS)], ids=str)
def test_every_architecture_is_close_enough(file, webgpu_backend, tmp_path):
    """With an fp32 cache an F32 file has no rounding that could flip a router's near tie."""
    oracle = crowded_logits(path := file.write(tmp_path), REFERENCE)
    if file.type == "F32":
        exact = configured(webgpu_backend, cache_type_k="f32", cache_type_v="f32")
        assert relative_error(oracle, crowded_logits(path, exact)) < 2e-4
    else:
        assert_close_enough(file, oracle, crowded_logits(path, webgpu_backend))


@pytest.mark.targets
def test_layers_and_experts_are_shared_with_the_cpu(webgpu_backend, tmp_path):
    path = Converted("mixtral").write(tmp_path)
    engine = new_engine(WeightFile(path), webgpu_backend, context=128, gpu_layers=1, n_cpu_moe=99)
    assert [len(stage.layers) for stage in engine.runner.plan.stages] == [1, 1]
    assert relative_error(reference_logits(path, PROMPT[:9]), logits_of(engine, PROMPT[:9])) < FLOAT_TOLERANCE


def test_a_model_that_does_not_fit_gives_layers_to_the_cpu(webgpu_backend, tmp_path):
    file = WeightFile(PACKED_MIXTURE.write(tmp_path))

    def gpu_layers(mib):
        return new_placement(
            file, configured(webgpu_backend, webgpu_memory_mib=mib), context=512
        ).plan.gpu_layers

    assert gpu_layers(1024) == 4 and any(0 < gpu_layers(mib) < 4 for mib in range(514, 524))


@pytest.mark.parametrize(("api", "share"), [("Metal", 2 / 3), ("Vulkan", 1 / 2)])
def test_an_integrated_gpu_takes_only_its_share_of_the_host(
    api, share, webgpu_backend, monkeypatch, tmp_path
):
    file = WeightFile(PACKED_MIXTURE.write(tmp_path))
    backend = webgpu_backend.with_device(name="laptop", api=api, is_software=False, is_discrete=False)

    def gpu_layers(share_mib, free_mib):
        monkeypatch.setattr(
            psutil, "virtual_memory", lambda: SimpleNamespace(total=share_mib / share * 2**20)
        )
        monkeypatch.setattr(host, "free_memory", lambda: free_mib << 20)
        return new_placement(file, backend, context=512).plan.gpu_layers

    assert gpu_layers(1024, 2048) == 4 and any(0 < gpu_layers(mib, 2048) < 4 for mib in range(514, 524))
    assert gpu_layers(1024, 514) == 4  # The CPU has no more memory to offer.


def test_the_context_keeps_a_layers_cache_within_one_binding(webgpu_backend, tmp_path):
    file, backend = WeightFile(LLAMA.write(tmp_path)), webgpu_backend.with_device(max_binding_bytes=1 << 20)
    assert new_placement(file, backend).budget().context == (1 << 20) // (2 * 64 * 2)
    with pytest.raises(DeviceError, match=r"largest buffer.* context of 4096 tokens"):
        new_placement(file, backend, context=5000, gpu_layers=99).budget()
