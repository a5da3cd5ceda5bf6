"""The true shapes of `synth_gguf.py`."""

import math

import pytest

from benchmarks import synth_gguf
from ringlet.weights import WeightFile
from tests.support import checkpoints
from tests.support.model_files import reference_logits

# Each language model's weights in billions, to as many digits as llama-bench or the model's card gives.
SIZES = {
    **{"gemma4-e4b": "7.46", "gemma4-26b-a4b": "25.23", "gemma4-31b": "30.70", "smollm3-3b": "3.08"},
    **{"glm-4.5-air": "106", "glm-4.7-flash": "29.94", "lfm2-1.2b": "1.17", "lfm2-8b-a1b": "8.3"},
    **{"granite-3.1-3b-a800m": "3.299", "granite-4.0-h-tiny": "6.939", "granite-4.1-3b": "3.40"},
    **{"ministral3-8b": "8.49", "nemotron-3-nano-30b-a3b": "31.58", "nemotron-nano-2-9b": "8.888"},
    **{"qwen3next-80b-a3b": "79.67", "qwen3.8-flash-next": "176.94", "qwen35-35b-a3b": "34.66"},
}


@pytest.mark.parametrize("name", SIZES)
def test_a_config_gives_the_published_number_of_weights(name, monkeypatch):
    written = []
    monkeypatch.setattr(synth_gguf, "byte_vocabulary", lambda size: {})
    monkeypatch.setattr(synth_gguf, "write_gguf", lambda path, metadata, tensors: written.extend(tensors))
    synth_gguf.main([name, "Q4_K_M", "unused"])
    billions, last_digit = float(SIZES[name]), 10 ** -len(SIZES[name].partition(".")[2])
    assert sum(math.prod(tensor.shape) for tensor in written) / 1e9 == pytest.approx(billions, abs=last_digit)


@pytest.mark.parametrize("name", ["gemma4-26b-a4b", "nemotron-3-nano-30b-a3b", "lfm2-1.2b", "llama-8b"])
def test_a_model_can_be_cut_to_its_first_layers(name, monkeypatch):
    written = []
    monkeypatch.setattr(synth_gguf, "byte_vocabulary", lambda size: {})
    monkeypatch.setattr(synth_gguf, "write_gguf", lambda path, metadata, tensors: written.extend(tensors))
    synth_gguf.main([name, "Q4_K_M", "unused", "--layers", "6"])
    assert {x.name.split(".")[1] for x in written if x.name.startswith("blk.")} == set("012345")


@pytest.mark.parametrize(("name", "mtp"), [("gemma4-small", False), ("glm4moe", True), ("qwen4exp", True)])
def test_a_file_from_a_config_runs(name, mtp, tmp_path):
    synth_gguf.write_config(path := tmp_path / "model.gguf", checkpoints.CONFIGS[name], "Q4_K_M", 0, mtp)
    assert reference_logits(path, [1, 2, 3]).isfinite().all()
    assert any("nextn" in tensor for tensor in WeightFile(path).shapes) == mtp
