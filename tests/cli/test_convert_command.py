import signal
from pathlib import Path

import pytest

from ringlet.cli.signals import handling
from ringlet.weights import WeightFile
from tests.support.checkpoints import save_checkpoint, tiny_model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tiny_model("llama"), tmp_path_factory.mktemp("checkpoint"))


def test_the_type_and_the_rotation_reach_the_file(ringlet, checkpoint, tmp_path):
    done = ringlet("convert", checkpoint, tmp_path / "out.gguf", "--type", "q4_0", "--rotate", 64)
    assert (done.status, done.out) == (0, "")
    metadata = WeightFile(tmp_path / "out.gguf").metadata
    assert (metadata["general.file_type"], metadata["prism.hadamard.block_size"]) == (2, 64)


def test_a_checkpoint_runs_as_its_q8_0_file_does(ringlet, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    ringlet("convert", checkpoint, tmp_path / "out.gguf", "--type", "Q8_0")
    file, first, second = (
        ringlet("run", model, "Hello", "--temp", 0, "-n", 8)
        for model in (tmp_path / "out.gguf", checkpoint, checkpoint)
    )
    assert file.out == first.out == second.out != ""
    assert "Converting" in first.err
    assert "Converting" not in second.err


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [
        ("out.gguf", ["--type", "Q3_K"], "Q3_K"),
        ("out.gguf", ["--rotate", 48], "48"),
        ("model.safetensors", [], "does not end in .gguf"),
        ("missing/out.gguf", [], "Cannot write"),
    ],
)
def test_a_refusal_leaves_nothing_behind(ringlet, checkpoint, tmp_path, out, options, cause):
    assert cause in ringlet("convert", checkpoint, tmp_path / out, *options).complaint
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_conversion_leaves_no_file(ringlet, checkpoint, tmp_path, monkeypatch, number):
    rename = Path.replace

    def interrupted(partial, target):
        signal.raise_signal(number)  # at the last moment, when the partial file is about to take its name
        return rename(partial, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    (folder := tmp_path / "out").mkdir()
    with handling(number, lambda *_: None):  # so that only the command's own handler can stop it
        assert ringlet("convert", checkpoint, folder / "out.gguf").status == 128 + number
    assert list(folder.iterdir()) == []
