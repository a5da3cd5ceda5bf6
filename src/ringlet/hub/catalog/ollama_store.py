"""Lists the models that Ollama has pulled. Its store is only ever read.

manifests/HOST/NAMESPACE/MODEL/TAG   JSON that lists the model's layers, each with a type and a digest
blobs/sha256-HEX                     a layer: the model, its projector, an adapter, parameters, a system text
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ringlet.errors import ModelError
from ringlet.gguf import GGUFFile
from ringlet.hub.catalog.entry import Entry

_ROOTS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # the user's, and the Linux service's
_FLAGS = {
    "temperature": "--temp",
    "typical_p": "--typical",
    "num_ctx": "--context",
    "num_predict": "--max-tokens",
    **{
        name: f"--{name.replace('_', '-')}"
        for name in ("top_k", "top_p", "min_p", "seed", "repeat_penalty", "repeat_last_n")
    },
    "presence_penalty": "--presence-penalty",
    "frequency_penalty": "--frequency-penalty",
}


def ollama_models() -> Iterator[Entry]:
    """Skip what is damaged, unreadable or not a GGUF file, such as a cloud model."""
    given = os.environ.get("OLLAMA_MODELS")
    for root in [given] if given else reversed(_ROOTS):
        with suppress(OSError):
            store = Path(root).expanduser()
            for manifest in store.glob("manifests/*/*/*/[!.]*"):
                with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                    yield _entry(store, manifest)


def _entry(store: Path, manifest: Path) -> Entry:
    layers: dict[str, list[Path]] = defaultdict(list)
    for layer in json.loads(manifest.read_bytes())["layers"]:
        if not re.fullmatch("sha256:[0-9a-f]{64}", layer["digest"]):
            raise ValueError("A digest must not name a path.")
        (blob := store / "blobs" / layer["digest"].replace(":", "-")).stat()
        layers[layer["mediaType"].rpartition(".")[2]].append(blob)
    flags = [f"--lora={blob}" for blob in layers["adapter"]]
    flags += [f"--mmproj={blob}" for blob in layers["projector"][:1] if _is_runnable(blob)]
    flags += [f"--system={blob.read_text('utf-8')}" for blob in layers["system"]]
    for blob in layers["params"]:
        params = json.loads(blob.read_bytes())
        flags += [f"{flag}={params[name]}" for name, flag in _FLAGS.items() if params.get(name) is not None]
        flags += ["--stop=" + stop.replace("\\", "\\\\") for stop in params.get("stop") or ()]
    return Entry(_name(*manifest.parts[-4:]), "ollama", layers["model"][0], tuple(flags))


def _is_runnable(projector: Path) -> bool:
    """A model whose projector Ringlet cannot run still reads text."""
    from ringlet.models.vision import PROJECTORS, projector_type

    with suppress(ModelError):
        return projector_type(GGUFFile(projector).metadata) in PROJECTORS
    return False


def _name(host: str, namespace: str, model: str, tag: str) -> str:
    """As `ollama list` does, leave out Ollama's own registry and its default namespace."""
    if "ollama" not in host.split("."):
        return f"{host}/{namespace}/{model}:{tag}"
    return f"{model}:{tag}" if namespace == "library" else f"{namespace}/{model}:{tag}"
