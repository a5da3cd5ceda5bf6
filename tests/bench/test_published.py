"""The true shapes of `synth_gguf.py`."""

import math

import pytest

from benchmarks import synth_gguf
from ringlet.weights import WeightFile
from tests.support import checkpoints
from tests.support.model_files import reference_logits

# The published counts of each language model's weights, in billions.
SIZES = {
    "qwen3.8-flash-next": 177,
    **{"gemma4-e4b": 7.5, "gemma4-26b-a4b": 25.2, "gemma4-31b": 30.7, "glm-4.5-air": 106, "smollm3-3b": 3.08},
    **{"granite-3.1-3b-a800m": 3.3, "granite-4.1-3b": 3.4, "ministral3-8b": 8.4, "qwen3next-80b-a3b": 80},
    **{"glm-4.7-flash": 30, "granite-4.0-h-tiny": 6.94, "lfm2-1.2b": 1.17, "lfm2-8b-a1b": 8.3},
    **{"nemotron-3-nano-30b-a3b": 31.6, "nemotron-nano-2-9b": 8.9},
}


@pytest.mark.parametrize("name", SIZES)
def test_a_config_gives_the_published_number_of_weights(name, monkeypatch):
    written = []
    monkeypatch.setattr(synth_gguf, "byte_vocabulary", lambda size: {})
    monkeypatch.setattr(synth_gguf, "write_gguf", lambda path, metadata, tensors: written.extend(tensors))
    synth_gguf.write_config("unused", synth_gguf.CONFIGS[name], "Q4_K_M", 0, mtp=False)
    assert sum(math.prod(tensor.shape) for tensor in written) / 1e9 == pytest.approx(SIZES[name], rel=0.02)


@pytest.mark.parametrize(("name", "mtp"), [("gemma4-small", False), ("glm4moe", True), ("qwen4exp", True)])
def test_a_file_from_a_config_runs(name, mtp, tmp_path):
    synth_gguf.write_config(path := tmp_path / "model.gguf", checkpoints.CONFIGS[name], "Q4_K_M", 0, mtp)
    assert reference_logits(path, [1, 2, 3]).isfinite().all()
    assert any("nextn" in tensor for tensor in WeightFile(path).shapes) == mtp
