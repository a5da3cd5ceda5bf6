from pathlib import Path

import pytest

from ringlet.errors import ModelError
from ringlet.hub import locate_checkpoint, locate_model

CHECKPOINT = {"config.json": b"{}", "model.safetensors": b"weights", "tokenizer.json": b"[]"}


@pytest.fixture
def conversions(monkeypatch):
    """Stands in for the converter, with one that copies the weights."""
    types = []

    def convert(source, out, *, type):
        types.append(type)
        out.write_bytes((source / "model.safetensors").read_bytes())

    monkeypatch.setattr("ringlet.hub.conversions.convert", convert)
    return types


def write_checkpoint(folder, weights):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, data in (CHECKPOINT | {"model.safetensors": weights}).items():
        Path(folder, name).write_bytes(data)


def test_a_checkpoint_is_fetched_without_its_extras(hub):
    hub.publish("owner/repo", CHECKPOINT | dict.fromkeys(["onnx/config.json", "model.bin", "M.gguf"], b"x"))
    folder = locate_checkpoint("owner/repo")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == CHECKPOINT


def test_a_hub_checkpoint_is_converted_again_only_when_it_changes(hub, conversions):
    hub.publish("owner/repo", CHECKPOINT)
    first = locate_model("owner/repo")
    hub.publish("owner/repo", CHECKPOINT | {"README.md": b"A new revision"})
    assert locate_model("owner/repo") == first
    assert conversions == ["Q8_0"]
    hub.publish("owner/repo", CHECKPOINT | {"model.safetensors": b"better weights"})
    assert locate_model("owner/repo").read_bytes() == b"better weights"


def test_a_hub_checkpoint_works_offline(hub, conversions):
    hub.publish("owner/repo", CHECKPOINT)
    online = locate_model("owner/repo"), locate_checkpoint("owner/repo")
    hub.go_down()
    assert (locate_model("owner/repo"), locate_checkpoint("owner/repo")) == online
    assert len(conversions) == 1


def test_a_changed_folder_replaces_only_its_own_conversion(conversions):
    write_checkpoint("one/model", b"one")
    write_checkpoint("two/model", b"two")
    old, other = locate_model("one/model"), locate_model("two/model")
    assert locate_model(Path("one/model").resolve()) == old
    write_checkpoint("one/model", b"retrained")
    assert locate_model("one/model").read_bytes() == b"retrained"
    assert (old.exists(), other.read_bytes(), len(conversions)) == (False, b"two", 3)


@pytest.mark.parametrize("locate", [locate_model, locate_checkpoint])
def test_other_folders_and_missing_ones_are_refused(locate):
    Path("empty").mkdir()
    with pytest.raises(ModelError, match=r"empty is not a checkpoint.*config\.json"):
        locate("empty")
    with pytest.raises(ModelError, match="typo does not exist"):
        locate("typo")
