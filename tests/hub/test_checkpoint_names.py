import json
from pathlib import Path

import pytest

from ringlet.errors import ModelError
from ringlet.hub import locate_checkpoint, locate_model
from ringlet.hub.catalog import find_model, list_models
from ringlet.hub.catalog.removal import remove_model

CHECKPOINT = {"config.json": b"{}", "model.safetensors": b"weights", "tokenizer.json": b"[]"}


@pytest.fixture
def conversions(monkeypatch):
    """Stands in for the converter, with one that copies the weights."""
    types = []

    def convert(source, out, *, type):
        types.append(type)
        out.write_bytes((source / "model.safetensors").read_bytes())

    monkeypatch.setattr("ringlet.convert.pipeline.convert", convert)
    return types


def write_checkpoint(folder, weights):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, data in (CHECKPOINT | {"model.safetensors": weights}).items():
        Path(folder, name).write_bytes(data)


def test_a_checkpoint_is_fetched_without_its_extras(hub):
    hub.publish("owner/repo", CHECKPOINT | dict.fromkeys(["onnx/config.json", "model.bin", "M.gguf"], b"x"))
    folder = locate_checkpoint("owner/repo")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == CHECKPOINT


def sharded(*shards):
    index = json.dumps({"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}).encode()
    return {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors.index.json": index}


def test_a_listed_file_that_is_never_read_may_answer_404(hub):
    optional = [
        "generation_config.json",
        "tokenizer_config.json",
        "chat_template.json",
        "chat_template.jinja",
    ]
    wanted = CHECKPOINT | dict.fromkeys(optional, b"{}")
    hub.publish("owner/repo", {"all_results.json": b"{}", "trainer_state.json": b"{}"} | wanted)
    hub.withheld.add("all_results.json")
    folder = locate_checkpoint("owner/repo")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == wanted


def test_only_the_shards_in_the_index_are_fetched(hub):
    shards = {"model-1-of-2.safetensors": b"one", "weights-2-of-2.safetensors": b"two"}
    strays = dict.fromkeys(["pytorch_model.bin", "model-1-of-3.safetensors", "model.fp32.safetensors"], b"x")
    wanted = sharded(*shards, *shards) | shards
    hub.publish("owner/repo", wanted | strays)
    locate_checkpoint("owner/repo")
    assert sorted(hub.downloads) == sorted(wanted)


@pytest.mark.parametrize("missing", ["b.safetensors", "tokenizer.json"])
def test_a_needed_file_that_is_not_listed_is_named_before_any_weights_are_fetched(hub, missing):
    files = sharded("a.safetensors", "b.safetensors") | {"a.safetensors": b"a", "b.safetensors": b"b"}
    del files[missing]
    hub.publish("owner/repo", files)
    with pytest.raises(ModelError, match=f"owner/repo has no {missing}"):
        locate_checkpoint("owner/repo")
    assert hub.downloads == ["config.json", "model.safetensors.index.json"]


def test_a_needed_file_that_answers_404_is_named(hub):
    hub.publish("owner/repo", CHECKPOINT)
    hub.withheld.add("model.safetensors")
    with pytest.raises(ModelError, match=r"lists owner/repo/model\.safetensors but does not serve it"):
        locate_checkpoint("owner/repo")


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


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_the_weights_that_transformers_prefers_are_fetched(hub, weights):
    wanted = {"config.json": b"{}", "tokenizer.json": b"[]", weights: b"new"}
    wanted["additional_chat_templates/tool_use.jinja"] = b"tools"
    hub.publish("owner/repo", wanted | {f"{weights}.index.json": b"{}", "old.safetensors": b"old"})
    locate_checkpoint("owner/repo")
    assert sorted(hub.downloads) == sorted(wanted)


@pytest.mark.parametrize("name", ["owner/repo", "some/local/folder"])
def test_a_checkpoint_is_converted_once_to_each_type_that_is_named(hub, conversions, name):
    hub.publish("owner/repo", CHECKPOINT | {"M-F16.gguf": b"published"})
    write_checkpoint("some/local/folder", b"weights")
    paths = [locate_model(f"{name}:{quant}") for quant in ("Q4_K_M", "Q6_K", "q4_k_m")]
    assert (conversions, paths[0]) == (["Q4_K_M", "Q6_K"], paths[2])
    assert locate_model("owner/repo:F16").read_bytes() == b"published"


def test_a_conversion_is_listed_and_removed_without_its_checkpoint(hub, conversions):
    hub.publish("owner/my-repo", CHECKPOINT)
    path = locate_model("owner/my-repo:q4_k_m")
    assert {name: entry.path for name, entry in list_models().items()} == {"owner/my-repo:Q4_K_M": path}
    assert remove_model(find_model(list_models(), "owner/my-repo")) == len(b"weights") and not list_models()
    hub.go_down()
    assert locate_model("owner/my-repo").read_bytes() == b"weights"
