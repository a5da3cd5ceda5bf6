import json

import pytest

from ringlet.cli.adapters import adapter_scales
from tests.support.adapters import Lora
from tests.support.model_files import Converted


@pytest.mark.parametrize(
    ("words", "scales"),
    [
        (["a", "b:-0.5", "a:2"], {"a": 3, "b": -0.5}),
        (["a,b:2"], {"a": 1, "b": 2}),
        ([r"C:\a", r"C:\b:2", "7"], {r"C:\a": 1, r"C:\b": 2, "7": 1}),
        (["x,y:2"], {"x,y": 2}),
    ],
)
def test_paths_and_scales(words, scales, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x,y").touch()
    assert adapter_scales(words) == scales


@pytest.mark.parametrize("words", [["run", "a.gguf", "Hi"], ["serve", "a.gguf", "--port", "0"]])
def test_a_missing_adapter_is_named_before_the_model_is_sought(ringlet, words):
    assert "absent-lora.gguf" in ringlet(*words, "--lora", "absent-lora.gguf:0.5").complaint


def test_perplexity_adapts_the_model_and_not_the_other(ringlet, tmp_path):
    model, text = Converted("llama").write(tmp_path), tmp_path / "text.txt"
    text.write_text("The quick brown fox jumps over the lazy dog.")

    def divergence(scale):
        options = "-c", 32, "--device", "cpu", "--json", "--lora", f"{Lora().write(model)}:{scale}"
        return json.loads(ringlet("perplexity", model, text, "--against", model, *options).out)[
            "kl_divergence"
        ]

    assert abs(divergence(0)) < 1e-5 < 0.01 < divergence(1)
