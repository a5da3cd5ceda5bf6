"""An adapter gives the logits of the model into whose weights it was merged."""

import functools

import pytest
import torch

import ringlet
from ringlet.backends.reference.backend import REFERENCE
from ringlet.config import EngineConfig
from ringlet.gguf import GGUFFile
from ringlet.llm.loaded_model import LoadedModel
from ringlet.weights import Adapter, WeightFile
from tests.models.peer import ADAPTED, POSITIONS, recorded_logits
from tests.support.adapters import TABLE, Lora
from tests.support.engines import logits_of, new_engine, new_plan
from tests.support.model_files import (
    FLOAT_TOLERANCE,
    PROMPT,
    Converted,
    mean_kl,
    reference_logits,
    relative_error,
    tensors_of,
    write_floats,
)

UP = "blk.0.ffn_up.weight"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda *case: Converted(*case).write(tmp_path_factory.mktemp("adapted")))


def adapted_logits(model, scales):
    adapters = [Adapter(lora.write(model), scale) for lora, scale in scales.items()]
    return logits_of(new_engine(WeightFile(model, adapters), REFERENCE, context=128), PROMPT)


def merged_logits(model, scales):
    tensors = tensors_of(model)
    for lora, scale in scales.items():
        factors = lora.factors(model)
        for name in {name.rpartition(".")[0] for name in factors}:
            a, b = factors[f"{name}.lora_a"], factors[f"{name}.lora_b"]
            tensors[name] += scale * (lora.alpha / lora.rank or 1) * (a @ b.T if name == TABLE else b @ a)
    return reference_logits(write_floats(model.with_name("merged.gguf"), GGUFFile(model).metadata, tensors))


@pytest.mark.parametrize(
    ("name", "rotate", "scales"),
    [
        ("phi3", None, {Lora(table=True): 0.5, Lora(rank=20, alpha=0.0): -0.25}),
        ("qwen35", 64, {Lora(): 1.0}),
    ],
)
def test_adapters_act_as_if_merged(written, name, rotate, scales):
    """Phi-3 cuts its stacked matrices. Qwen3.5 also interleaves its gates and, if rotated, regroups heads."""
    expected = merged_logits(written(name), scales)
    assert relative_error(expected, adapted_logits(written(name, "F32", rotate), scales)) < 1e-4
    assert relative_error(expected, reference_logits(written(name))) > 0.1


def test_llama_cpp_agrees(written):
    for name, (case, lora) in ADAPTED.items():
        logits = adapted_logits(written(case.checkpoint), {lora: 1.0})
        assert relative_error(logits[POSITIONS], recorded_logits(name)) < FLOAT_TOLERANCE


def test_load_adapts_a_packed_and_rotated_model_on_the_cpus_kernels(written):
    model = written("llama-tied", "Q4_0", 32)
    expected = adapted_logits(model, {Lora(): 2.0})
    with ringlet.load(model, device="cpu", context=128, lora={Lora().write(model): 2}) as adapted:
        assert mean_kl(expected, adapted.logits(PROMPT)) < 2.5e-4
    assert mean_kl(expected, reference_logits(model)) > 0.1


def test_a_model_that_wakes_keeps_its_adapter(written):
    model = written("llama")
    loaded = LoadedModel(model, EngineConfig(device="cpu", context=64), lora=Lora().write(model))
    loaded.driver.close()
    loaded.reload()
    logits = torch.from_numpy(loaded.driver.logits(PROMPT[:8]))
    loaded.driver.close()
    assert relative_error(adapted_logits(model, {Lora(): 1.0})[:8], logits) < FLOAT_TOLERANCE


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.type": "model"}, {}, "is not a LoRA adapter"),
        ({"general.architecture": "qwen2"}, {}, "is for 'qwen2' models, not 'llama'"),
        ({"adapter.alora.invocation_tokens": 1}, {}, "activated LoRA"),
        ({}, {f"{UP}.lora_b": None}, "without its other factor"),
        ({}, {"output_norm.weight": torch.ones(128)}, "no factor of a LoRA"),
        ({}, {f"{UP}.lora_a": torch.ones(4, 64)}, r"factors \(4, 64\) and \(320, 4\)"),
        ({}, {f"{UP}.lora_b": torch.full((320, 4), torch.nan)}, "not finite"),
        ({}, {f"blk.9.ffn_up.weight.lora_{x}": torch.ones(4, 4) for x in "ab"}, "changes 'blk.9.ffn_up"),
        ({}, {f"{TABLE}.lora_{x}": torch.ones(4, 4) for x in "ab"}, "which the model has rotated"),
    ],
)
def test_an_adapter_that_does_not_suit_is_refused(written, tmp_path, keys, tensors, cause):
    model = written("llama-tied", "Q4_0", 32)
    kept = {name: x for name, x in (Lora().factors(model) | tensors).items() if x is not None}
    path = write_floats(tmp_path / "odd.gguf", Lora().keys(model) | keys, kept)
    with pytest.raises(ringlet.ModelError, match=cause):
        new_plan(WeightFile(model, [Adapter(path)]), REFERENCE)


@pytest.mark.parametrize("lora", [3, ["a.gguf"], {3: 1.0}, {"a.gguf": "1"}, {"a.gguf": torch.inf}])
def test_a_bad_argument_is_refused_before_the_model_is_sought(lora):
    with pytest.raises(ringlet.InputError, match=r"lora|scale"):
        ringlet.load("missing.gguf", device="cpu", lora=lora)
