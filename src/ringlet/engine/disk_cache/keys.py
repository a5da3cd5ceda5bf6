"""Names the entries of a prompt, by a hash of the model and of all the tokens on which each depends."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

import numpy as np

from ringlet.engine.disk_cache.store import VERSION, Entry
from ringlet.engine.kv_cache.prefix_cache import CopyKind
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.graph.ops.state import PAGE

SAMPLE_BYTES = 4096  # of each tensor, since hashing a whole model would take longer than loading it
SETTINGS = "rope_scaling", "rope_scale", "rope_freq_base", "yarn_orig_ctx", "override_kv"


def fingerprint(runner: ModelRunner) -> bytes:
    """Hash all but the tokens that decides what the caches hold, and how they are laid out."""
    plan, file, digest = runner.plan, runner.plan.file, hashlib.sha256()
    facts: list[object] = [VERSION, plan.rope_context, *(getattr(plan.config, name) for name in SETTINGS)]
    with suppress(metadata.PackageNotFoundError):  # A release may change a kernel's layout.
        facts.append(metadata.version("ringlet"))
    for workspace in runner.workspaces:
        backend, states = workspace.backend, workspace.stage.states.values()
        types = (
            name or backend.default_cache_type
            for name in (plan.config.cache_type_k, plan.config.cache_type_v)
        )
        facts += [type(backend).__name__, *types, *((workspace.kind(state), state) for state in states)]
    for part in *file.parts, *(file.projector.parts if file.projector else ()):
        facts += [part.size, part.path.stat().st_mtime_ns]
        for name in part.tensors:
            digest.update(part.data(name)[:SAMPLE_BYTES].data)
    facts += [adapter.digest() for adapter in file.adapters]
    digest.update(repr(facts).encode())
    return digest.digest()


class PromptKeys:
    def __init__(self, model: bytes, tokens: np.ndarray, lora_scales: Sequence[float] = ()) -> None:
        self._tokens = tokens.astype("<i8")
        self._hashes = [
            hashlib.sha256(model + np.array(lora_scales, "<f8").tobytes())
        ]  # after each whole page

    def entry(self, kind: CopyKind, length: int) -> Entry:
        """Name the state after the first `length` tokens, or the page that holds the last of them."""
        whole = length // PAGE
        for index in range(len(self._hashes) - 1, whole):
            self._hashes.append(self._hashes[index].copy())
            self._hashes[-1].update(self._tokens[index * PAGE :][:PAGE].data)
        digest = self._hashes[whole].copy()
        digest.update(self._tokens[whole * PAGE : length].data)
        return Entry(kind, length, digest.hexdigest()[:32])

    def pages(self, kind: CopyKind, indices: range, length: int) -> list[Entry]:
        """Name these pages of the first `length` tokens."""
        return [self.entry(kind, min((index + 1) * PAGE, length)) for index in indices]
