"""The dense architectures, against `transformers` and against llama.cpp's recorded logits."""

import functools

import pytest
import torch

from ringlet.backends.reference.backend import REFERENCE
from ringlet.engine.planning import budget
from ringlet.errors import ModelError
from ringlet.graph.ops.attention import Attention
from ringlet.graph.trace import trace
from ringlet.models import open_model
from ringlet.weights import WeightFile
from tests.models.peer import POSITIONS, recorded_logits
from tests.support.checkpoints import tiny_model
from tests.support.engines import logits_of, new_engine, new_plan
from tests.support.model_files import (
    DENSE_FILES,
    FLOAT_TOLERANCE,
    PROMPT,
    Converted,
    reference_logits,
    relative_error,
    rewritten,
)

EXACT = 1e-4  # both sides compute in fp32


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda case: case.write(tmp_path_factory.mktemp("dense")))


@torch.no_grad()
def transformers_logits(model, ids=PROMPT):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


@pytest.mark.parametrize("case", DENSE_FILES, ids=str)
def test_all_three_agree(case, written):
    expected, ours = transformers_logits(tiny_model(case.checkpoint)), reference_logits(written(case))
    assert relative_error(expected, ours) < EXACT
    assert relative_error(ours[POSITIONS], recorded_logits(case)) < FLOAT_TOLERANCE


@pytest.mark.parametrize("name", ["llama-biased", "gemma3-capped", "phi3-long"])
def test_the_cpus_kernels_agree(name, written, cpu_backend):
    path = written(Converted(name))
    logits = logits_of(new_engine(WeightFile(path), cpu_backend, context=128), PROMPT)
    assert relative_error(reference_logits(path), logits) < FLOAT_TOLERANCE


def test_a_rotated_qwen3(written):
    logits = reference_logits(written(Converted("qwen3", rotate=64)))
    assert relative_error(transformers_logits(tiny_model("qwen3")), logits) < EXACT


def test_a_short_context_takes_phi3s_short_factors(written):
    logits = reference_logits(written(Converted("phi3-long")), PROMPT[:60], context=64)
    assert relative_error(transformers_logits(tiny_model("phi3-long"), PROMPT[:60]), logits) < EXACT


def test_so_does_a_context_that_memory_has_made_short(written, monkeypatch):
    monkeypatch.setattr(budget, "MIN_CONTEXT", 64)
    monkeypatch.setattr(budget, "_count_spare_pages", lambda *_: 1)
    path = written(Converted("phi3-long"))
    engine = new_engine(WeightFile(path), REFERENCE)
    assert engine.context == 64
    assert (
        relative_error(reference_logits(path, PROMPT[:60], context=64), logits_of(engine, PROMPT[:60]))
        < EXACT
    )


def test_a_gemma3_of_62_layers_scales_its_scores_by_its_width(written, tmp_path):
    deep = rewritten(written(Converted("gemma3")), tmp_path / "deep.gguf", {"gemma3.block_count": 62})
    model = open_model(WeightFile(deep))
    layer = trace(lambda x: model.layers(x, range(1)), model.width)
    (attention,) = (op for op in layer.ops() if isinstance(op, Attention))
    assert attention.scale == (128 / 4) ** -0.5


def test_qwen2s_biases_cost_no_launch(written):
    biased, plain = (
        new_plan(WeightFile(written(Converted(name))), REFERENCE) for name in ("qwen2", "mistral")
    )
    assert list(map(type, biased.ops)) == list(map(type, plain.ops))


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("rope.scaling.type", "dynamic", "RoPE scaling of the type 'dynamic'"),
        ("rope.scaling.factor", -2.0, "-2.0 for rope.scaling.factor"),
        ("rope.freq_base_swa", 0.0, "0.0 for rope.freq_base_swa"),
        ("attention.sliding_window", 1 << 31, "for attention.sliding_window"),
        ("attention.sliding_window_pattern", 0, "0 for attention.sliding_window_pattern"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(written, tmp_path, key, value, named):
    path = rewritten(written(Converted("gemma3-capped")), tmp_path / "odd.gguf", {f"gemma3.{key}": value})
    with pytest.raises(ModelError, match=named):
        new_plan(WeightFile(path), REFERENCE)
