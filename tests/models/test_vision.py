"""Each vision encoder with its language model, from a picture's pixels to logits, beside `transformers`."""

from contextlib import closing

import pytest
import torch

from ringlet.backends.reference.backend import REFERENCE
from ringlet.convert import convert, projector_path
from ringlet.errors import ModelError
from ringlet.gguf import GGUFFile
from ringlet.media.processors import Gemma4Processor, Idefics3Processor, QwenProcessor
from ringlet.media.tiles import Grid
from tests.models.their_projectors import NAMES, as_they_write_it
from tests.support import vision
from tests.support.checkpoints import update_tensors
from tests.support.model_files import relative_error, tensors_of, write_floats
from tests.support.vision import MODELS, asking, expected_logits, load, logits_of, noise, write_model

IMAGES = [noise(83, 45), noise(50, 170, seed=1)]
CHAT = asking("Compare ", IMAGES[0], " with ", IMAGES[1], ", and tell me which of them is the brighter.")


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setattr("ringlet.llm.loaded_model.open_backend", lambda config: REFERENCE)


def error_of(name, path, **options):
    """Steps of 128 tokens cut through some tiles."""
    with closing((model := load(path, max_prefill_tokens=128, **options)).driver):
        prompt = model.prompter.plain_chat(CHAT)
        assert len(prompt.ids) > 128
        return relative_error(expected_logits(name, prompt.ids, IMAGES), logits_of(model, prompt))


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_transformers(name, tmp_path, reference):
    assert error_of(name, write_model(name, tmp_path)) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_llama_cpp_s_projectors_give_the_same(name, tmp_path, reference):
    path = write_model(name, tmp_path)
    theirs = as_they_write_it(name, projector_path(path), tmp_path / "theirs.gguf")
    if name == "qwen25vl":  # Their converter drops the size of a window, which in published models is 112.
        keys = {**GGUFFile(theirs).metadata, "clip.vision.window_size": 24}
        theirs = write_floats(tmp_path / "windowed.gguf", keys, tensors_of(theirs))
    limit = {"qwen": 90, "gemma4": 70}.get(MODELS[name][0])  # It drops the limits on a picture's area too.
    assert error_of(name, path, mmproj=str(theirs), image_max_tokens=limit) < 1e-4


def test_deepstack_reaches_layers_on_both_devices(tmp_path, monkeypatch, capsys):
    class Accelerator(type(REFERENCE)):
        info = REFERENCE.info._replace(is_accelerator=True)

        def host(self):
            return REFERENCE

    monkeypatch.setattr("ringlet.llm.loaded_model.open_backend", lambda config: Accelerator(REFERENCE.device))
    assert error_of("qwen3vl", write_model("qwen3vl", tmp_path), gpu_layers=1) < 1e-4
    assert "1 of 2 layers run on" in capsys.readouterr().err


@pytest.mark.targets
@pytest.mark.parametrize("name", ["smolvlm", "qwen3vl", "qwen25vl", "gemma4", "gemma4-small"])
def test_the_cpu_s_kernels_agree(name, tmp_path):
    assert error_of(name, write_model(name, tmp_path)) < 5e-3


@pytest.mark.targets
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_triton_s_kernels_agree(name, tmp_path, model_backend, monkeypatch):
    """The tiny hybrid magnifies rounding: fp16 matmuls move `transformers`'s own logits by 1.4%."""
    monkeypatch.setattr("ringlet.llm.loaded_model.open_backend", model_backend.configured)
    assert error_of(name, write_model(name, tmp_path)) < (0.04 if name == "qwen35" else 5e-3)


@pytest.mark.targets
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3vl", "qwen25vl", "gemma4-small"])
def test_webgpu_s_kernels_agree(name, tmp_path, webgpu_backend, monkeypatch):
    monkeypatch.setattr("ringlet.llm.loaded_model.open_backend", webgpu_backend.configured)
    assert error_of(name, write_model(name, tmp_path)) < 5e-3


def test_older_files_name_the_two_halves_of_the_mlp_the_wrong_way_round(tmp_path, reference):
    projector = projector_path(path := write_model("smolvlm", tmp_path))
    swapped = {
        name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up"): x
        for name, x in tensors_of(projector).items()
    }
    older = write_floats(tmp_path / "older.gguf", GGUFFile(projector).metadata, swapped)
    assert error_of("smolvlm", path, mmproj=str(older)) < 1e-4


def test_a_projector_with_a_stray_tensor_or_of_another_model_is_refused(tmp_path, reference):
    projector = projector_path(path := write_model("qwen3vl", tmp_path))
    tensors = tensors_of(projector) | {"v.pre_ln.weight": torch.ones(64)}
    for wrong, cause in (
        (
            write_floats(tmp_path / "stray.gguf", GGUFFile(projector).metadata, tensors),
            "the tensor 'v.pre_ln",
        ),
        (projector_path(write_model("qwen35", tmp_path)), "other DeepStack layers"),
        (projector_path(write_model("smolvlm", tmp_path)), "projector of another model"),
        (path, "is no projector"),
    ):
        with pytest.raises(ModelError, match=cause):
            load(path, mmproj=str(wrong))


def test_a_checkpoint_that_has_lost_its_encoder_still_converts(tmp_path, capsys):
    folder = vision.write_checkpoint("smolvlm", tmp_path)
    update_tensors(folder, {"model.vision_model.post_layernorm.bias": None})
    convert(folder, out := tmp_path / "m.gguf", type="F32")
    assert out.exists() and not projector_path(out).exists()
    assert "will not see pictures" in capsys.readouterr().err


@pytest.mark.parametrize("size", [(2, 2), (20, 12), (36, 44), (333, 97), (97, 333), (900, 900), (700, 5)])
def test_pictures_of_any_shape_get_the_tokens_that_transformers_gives(size):
    def tokens(processor):
        return sum(piece.tokens for piece in processor.layout(*size) if isinstance(piece, Grid))

    def theirs(name):
        return vision.image_processor(name)([[noise(*size)]], return_tensors="pt")

    assert tokens(Idefics3Processor(8, 16, 64)) == 16 * len(theirs("smolvlm").pixel_values[0])
    assert tokens(Gemma4Processor(12, 70)) == theirs("gemma4").num_soft_tokens_per_image[0]
    assert 4 * tokens(QwenProcessor(8, 90, 6)) == len(theirs("qwen35").pixel_values)


def test_a_thin_strip_stays_within_the_limit():
    assert QwenProcessor(32, 4096, 8).grid(10**7, 1) == Grid(1, 4096)
