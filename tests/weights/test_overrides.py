"""The RoPE options and `override_kv` give what a file with those keys gives."""

import numpy as np
import pytest

import ringlet
from ringlet.config import EngineConfig
from tests.support.model_files import PROMPT, Converted, rewritten

YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 32}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return Converted("llama").write(tmp_path_factory.mktemp("overrides"))


def run(path, **options):
    with ringlet.load(path, device="cpu", spec_type="none", max_num_seqs=1, **options) as model:
        return model.logits(PROMPT[:16]).numpy(), model._model.context


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        (
            {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 32},
            {"context_length": 128} | {f"rope.scaling.{key}": value for key, value in YARN.items()},
        ),
        ({"rope_scale": "4"}, {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}),
        ({"rope_freq_base": 50}, {"rope.freq_base": 50.0}),
        (
            {"override_kv": "llama.rope.freq_base=float:50,llama.context_length=int:64"},
            {"rope.freq_base": 50.0, "context_length": 64},
        ),
    ],
)
def test_an_option_equals_its_keys(file, tmp_path, options, keys):
    edited = rewritten(file, tmp_path / "edited.gguf", {f"llama.{key}": x for key, x in keys.items()})
    (logits, context), (expected, expected_context) = run(file, **options), run(edited)
    assert np.array_equal(logits, expected) and context == expected_context
    assert not np.allclose(logits, run(file)[0], atol=1e-3)


def test_overrides_are_typed_and_text_may_hold_commas():
    config = EngineConfig.parse(override_kv="a.b=bool:false,c=str:x, y=z,d=int:-1")
    assert config.override_kv == {"a.b": False, "c": "x, y=z", "d": -1}
    for wrong in "a", "a=1", "a=int:x", "a=list:1", {"a": [1]}:
        with pytest.raises(ringlet.InputError, match="KEY=TYPE:VALUE"):
            EngineConfig.parse(override_kv=wrong)
