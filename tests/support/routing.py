"""A real `ringlet serve` with no model, over a folder, a hub cache and an Ollama store of its own."""

import hashlib
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager

import psutil

from tests.support.scripted import WORDS, write_scripted
from tests.support.serving import Served, wait_until
from tests.support.vocabularies import vocabulary


def write_speaker(path, word):
    """Write the scripted model, with `word` as the start of its sentence."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_scripted(path, vocabulary(words=[word, *WORDS[1:]]))


def add_to_ollama(store, name, **layers):
    """`name` is HOST/NAMESPACE/MODEL/TAG, and each layer is bytes."""
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    (store / "blobs").mkdir(exist_ok=True)
    listed = []
    for kind, data in layers.items():
        (store / "blobs" / f"sha256-{(digest := hashlib.sha256(data).hexdigest())}").write_bytes(data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest


class Routed(Served):
    def __init__(self, process, url):
        super().__init__(None, url)
        self.process = process

    def statuses(self):
        return {model["id"]: model["status"] for model in self.http.get("/models").json()["data"]}

    def loaded(self):
        return {name for name, status in self.statuses().items() if status["value"] == "loaded"}

    def process_of(self, name):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if f"--alias={name}" in child.cmdline())


@contextmanager
def routing(home, *flags, **variables):
    stores = {
        "HF_HUB_CACHE": home / "cache",
        "HF_ASSETS_CACHE": home / "assets",
        "OLLAMA_MODELS": home / "ollama",
    }
    command = [sys.executable, "-m", "ringlet", "serve", "--port=0", "--device=cpu", "-t", "1", "--no-warmup"]
    log = home / "router.log"
    with (
        log.open("w") as stderr,
        subprocess.Popen([*command, *flags], env=os.environ | stores | variables, stderr=stderr) as process,
    ):
        try:
            wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None)
            url = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())
            assert url, log.read_text()
            with Routed(process, url[0]) as routed:
                yield routed
        finally:
            process.terminate()
