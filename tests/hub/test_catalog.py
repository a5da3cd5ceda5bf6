"""The models on a machine, their names, and the presets that adjust them."""

import json
from pathlib import Path

import pytest
from typer.main import get_command

from ringlet.cli.app import build_app
from ringlet.cli.presets import read_presets, with_presets
from ringlet.errors import InputError
from ringlet.gguf import write_gguf
from ringlet.hub import locate_model
from ringlet.hub.catalog import find_model, list_models
from tests.support.routing import add_to_ollama

OWN_FLAGS = get_command(build_app()).commands["serve"].own_flags


def test_a_folder_names_its_models_as_llama_server_does(tmp_path):
    files = """a.gguf B-00001-of-00002.gguf B-00002-of-00002.gguf mmproj-a.gguf ._a.gguf notes.txt
    c/model.GGUF c/mmproj-f16.gguf d/x.gguf d/y.gguf"""
    for file in map((tmp_path / "m").joinpath, files.split()):
        file.parent.mkdir(exist_ok=True)
        file.write_text("1")
    assert {name: entry.size for name, entry in list_models(tmp_path / "m").items()} == {
        "a": 1, "B": 2, "c": 1, "d/x": 1, "d/y": 1
    }  # fmt: skip


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("o/r", "m-Q4_K_M.gguf"),
        ("O/R:q8_0", "m.Q8_0.gguf"),
        ("hf.co/o/r:latest", "m-Q4_K_M.gguf"),
        ("https://hf.co/o/r/tree/main", "m-Q4_K_M.gguf"),
        ("https://hf.co/o/r/resolve/main/m.Q8_0.gguf?download=true", "m.Q8_0.gguf"),
        ("o/r/plain.gguf", "plain.gguf"),
        ("o/r:F16", None),
        ("o", None),
    ],
)
def test_downloads_are_found_by_any_spelling(hub, name, file):
    hub.publish("o/r", files := ["m-Q4_K_M.gguf", "m.Q8_0.gguf", "plain.gguf", "mmproj-F16.gguf"])
    for each in files:
        locate_model(f"o/r/{each}")
    models = list_models()
    assert [*models] == ["o/r/plain.gguf", "o/r:Q4_K_M", "o/r:Q8_0"]
    entry = find_model(models, name)
    assert (entry and entry.path.name) == file


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        (":Q4_K_XL", ["m-UD-Q4_K_XL.gguf", "m-Q8_0.gguf"]),
        (":i1-Q4_K_S", ["m.i1-Q4_K_S.gguf", "m-Q8_0.gguf"]),
        (":fp16", ["m-fp16.gguf"]),
        (":Q2_0", ["m-Q2_0.gguf", "m-Q2_0-mtp.gguf"]),
        ("", ["m-UD-Q4_K_M.gguf", "m-Q8_0.gguf"]),
    ],
)
def test_a_download_is_found_by_the_name_that_pulled_it(hub, quant, files):
    hub.publish("o/r", files)
    for each in files:
        locate_model(f"o/r/{each}")
    assert find_model(models := list_models(), f"hf.co/o/r{quant}").path == locate_model(f"o/r{quant}")
    assert not any(find_model(models, name) for name in ("o", "o:fp16", "o/r:Q4", "o/r2"))


def test_ollamas_store_is_read_in_place(tmp_path):
    store, params = tmp_path / "ollama", b'{"temperature": 0.2, "stop": ["a\\\\n"], "top_k": null}'
    add_to_ollama(store, "ollama.test/library/a/7b", model=b"A", params=params, adapter=b"L", system=b"Hi")
    add_to_ollama(store, "ollama.test/me/b/latest", model=b"B")
    add_to_ollama(store, "other.test/me/c/Q8_0", model=b"C")
    add_to_ollama(store, "ollama.test/library/cloud/latest")
    add_to_ollama(store, "ollama.test/library/cut/latest").write_text("{")
    escape = {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "../manifests"}]}
    add_to_ollama(store, "ollama.test/library/escape/latest").write_text(json.dumps(escape))
    models = list_models()
    assert {name: entry.path.read_text() for name, entry in models.items()} == {
        "a:7b": "A", "me/b:latest": "B", "other.test/me/c:Q8_0": "C"
    }  # fmt: skip
    adapter, *flags = models["a:7b"].flags
    assert Path(adapter.removeprefix("--lora=")).read_text() == "L"
    assert flags == ["--system=Hi", "--temp=0.2", "--stop=a\\\\n"]


@pytest.mark.parametrize(("kind", "sees"), [("gemma3", True), ("mlp", False)])
def test_ollamas_projector_is_named_only_if_it_can_run(tmp_path, kind, sees):
    write_gguf(projector := tmp_path / "p.gguf", {"clip.projector_type": kind}, [])
    add_to_ollama(
        tmp_path / "ollama", "ollama.test/library/a/7b", model=b"A", projector=projector.read_bytes()
    )
    assert [flag.partition("=")[0] for flag in list_models()["a:7b"].flags] == ["--mmproj"] * sees


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n\t")])
def test_a_preset_takes_flags_in_any_spelling(tmp_path, saved):
    text = """version = 1\n[*]\nLLAMA_ARG_N_PARALLEL = 2\n# a note\n[o/r:Q8_0]\nhf = o/r:Q8_0\nngl = all ; why
    [mine]\nmodel = "my file.gguf"\nwarmup = false\njinja = true\nchat-template-kwargs = {"a": "5%"}
    [none]\nc=1"""
    (file := tmp_path / "models.ini").write_bytes(saved(text).encode())
    models = with_presets({}, read_presets(file, OWN_FLAGS))
    assert {name: (entry.path, *entry.flags) for name, entry in models.items()} == {
        "o/r:Q8_0": (None, "--parallel=2", "--hf-repo=o/r:Q8_0", "--gpu-layers=9999"),
        "mine": (Path("my file.gguf"), "--parallel=2", "--no-warmup", '--chat-template-kwargs={"a": "5%"}'),
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ctx = 5", "cannot use ctx"),
        ("warmup", "line 2"),
        ("warmup = maybe", "give 1 or 0"),
        ("api-key = k", "whole server"),
        ("ssl-key-file = k", "no TLS"),
    ],
)
def test_a_bad_preset_is_refused(tmp_path, line, cause):
    (file := tmp_path / "models.ini").write_text(f"[a]\n{line}\n")
    with pytest.raises(InputError, match=cause):
        read_presets(file, OWN_FLAGS)
