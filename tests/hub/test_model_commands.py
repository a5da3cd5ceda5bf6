"""`ringlet pull`, `list` and `rm`. tests/server/test_router.py has `ps`."""

import hashlib
import json
import os
import random
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from huggingface_hub.constants import DOWNLOAD_CHUNK_SIZE
from huggingface_hub.file_download import http_get

from ringlet.hub.locate import download_model
from tests.cli.conftest import ringlet  # noqa: F401
from tests.support.routing import add_to_ollama
from tests.support.serving import wait_until

# ruff: noqa: F811


def names(outcome):
    return [line.split()[0] for line in outcome.out.splitlines()[1:]]


def test_a_pulled_model_is_listed_until_it_is_removed(ringlet, hub, tmp_path):
    parts = {f"m-Q8_0-0000{n}-of-00002.gguf": bytes([n]) * 600_000 for n in (1, 2)}
    hub.publish("o/r", parts | {"m-Q4_K_M.gguf": b"small"})
    assert Path(ringlet("pull", "hf.co/o/r:latest").out.strip()).read_bytes() == b"small"
    first, *progress, last = map(json.loads, ringlet("pull", "o/r:Q8_0", "--json").out.splitlines())
    assert (first["status"], last["status"]) == ("pulling manifest", "success")
    assert [*{line["digest"]: line["completed"] for line in progress}.values()] == [600_000] * 2
    assert names(ringlet("list")) == ["o/r:Q4_K_M", "o/r:Q8_0"]
    assert "no single model" in ringlet("rm", "o/r").complaint
    assert ringlet("rm", "O/R:q8_0").out == "Deleted o/r:Q8_0, which frees 1.2 MB.\n"
    assert names(ringlet("list")) == ["o/r:Q4_K_M"]
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*") if file.is_file()) < 10_000


def test_a_projector_is_removed_with_the_last_model_that_uses_it(ringlet, hub, tmp_path):
    hub.publish("o/r", {"m-Q4_0.gguf": b"4", "Q8_0/m-Q8_0.gguf": b"8", "mmproj-F16.gguf": bytes(500_000)})
    for quant in "Q4_0", "Q8_0":
        ringlet("pull", f"o/r:{quant}")
    assert "frees 0.0 MB" in ringlet("rm", "o/r:Q4_0").out
    assert "frees 0.5 MB" in ringlet("rm", "o/r:Q8_0").out
    assert not [*tmp_path.glob("cache/*/blobs/*")]


def test_a_pull_that_was_stopped_resumes(ringlet, hub, tmp_path):
    hub.publish("o/r", {"m.gguf": (content := random.Random(0).randbytes(DOWNLOAD_CHUNK_SIZE + 1000))})
    hub.stall_at, cache = DOWNLOAD_CHUNK_SIZE + 1, tmp_path / "cache"
    variables = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
    with subprocess.Popen([sys.executable, "-m", "ringlet", "pull", "o/r"], env=variables) as process:
        try:
            wait_until(lambda: any(file.stat().st_size for file in cache.rglob("*.incomplete")))
        finally:
            process.send_signal(signal.SIGTERM)
    listed, (partial,) = ringlet("list"), cache.rglob("*.incomplete")
    assert names(listed) == [] and "10.5 MB of o/r" in listed.err and str(partial) in listed.err
    hub.stall_at = None
    assert Path(ringlet("pull", "o/r").out.strip()).read_bytes() == content
    assert hub.starts == [0, DOWNLOAD_CHUNK_SIZE] and not [*cache.rglob("*.incomplete")]


@pytest.mark.parametrize(
    ("left", "starts"), [(b"weights", []), (b"\0\0", [2, 0]), (b"weights and more", []), (b"another", [0])]
)
def test_what_an_earlier_pull_left_is_checked(ringlet, hub, tmp_path, left, starts):
    hub.publish("o/r", {"m.gguf": b"weights"})
    (blobs := tmp_path / "cache/models--o--r/blobs").mkdir(parents=True)
    (blobs / f"{hashlib.sha256(b'weights').hexdigest()}.incomplete").write_bytes(left)
    pulled = ringlet("pull", "o/r")
    assert (Path(pulled.out.strip()).read_bytes(), hub.starts) == (b"weights", starts)
    assert ("starts over" in pulled.err) == (0 in starts)


def test_two_pulls_at_once_make_a_sound_file_where_locks_do_not_hold(hub, monkeypatch):
    def overtaken(*arguments, **options):
        monkeypatch.setattr("ringlet.hub.download.http_get", http_get)
        download_model("o/r")
        http_get(*arguments, **options)

    hub.publish("o/r", {"m.gguf": b"weights"})
    monkeypatch.setattr("ringlet.hub.download.WeakFileLock", nullcontext)
    monkeypatch.setattr("ringlet.hub.download.http_get", overtaken)
    assert download_model("o/r").read_bytes() == b"weights" and hub.starts == [0, 0]


def test_only_the_hubs_models_are_pulled_and_removed(ringlet, hub, tmp_path):
    hub.publish("o/r", ["m.gguf"])
    ringlet("pull", "o/r")
    add_to_ollama(tmp_path / "ollama", "ollama.test/library/a/latest", model=b"A")
    (tmp_path / "mine.gguf").write_text("mine")
    assert "ollama rm" in ringlet("rm", "o/r", "a").complaint
    assert "no single model" in ringlet("rm", "mine.gguf").complaint
    assert names(ringlet("list", "--models-dir", tmp_path)) == ["a:latest", "mine", "o/r/m.gguf"]
    for name in "llama3:8b", tmp_path / "mine.gguf":
        assert "not a hub name" in ringlet("pull", name).complaint


def test_removing_keeps_a_blob_that_another_file_or_the_user_has(ringlet, hub, tmp_path):
    hub.publish("o/r", {"m-Q4_0.gguf": b"same", "m-Q8_0.gguf": b"same"})
    first, second = (Path(ringlet("pull", f"o/r:{quant}").out.strip()) for quant in ("Q4_0", "Q8_0"))
    (mine := tmp_path / "mine.gguf").write_text("mine")
    first.with_name("m-F16.gguf").symlink_to(mine)
    ringlet("rm", "o/r:Q4_0", "o/r:F16")
    assert (names(ringlet("list")), second.read_text(), mine.read_text()) == (["o/r:Q8_0"], "same", "mine")
