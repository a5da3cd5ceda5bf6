"""Builds engines and their parts from a back end and keyword options."""

from dataclasses import replace

import numpy as np
import torch

from ringlet.backends.common.kernel_backend import KernelBackend
from ringlet.backends.common.targets import TARGETS
from ringlet.backends.reference.backend import REFERENCE
from ringlet.backends.registry import open_backend
from ringlet.backends.triton.backend import TritonBackend
from ringlet.config import EngineConfig
from ringlet.engine import Engine
from ringlet.engine.planning.placement import Placement
from ringlet.engine.planning.plan import Plan


def config_of(backend, **options):
    return replace(EngineConfig(**vars(backend.config)), **options)


def configured(backend, **options):
    """Return the back end with more options. The builders below pass them on to the engine."""
    return backend.configured(config_of(backend, **options))


def backend_for(device="auto", **options):
    return open_backend(EngineConfig.parse(device=device, **options))


def absent_gpu(target, **facts):
    return TritonBackend.absent(TARGETS[target]).with_device(**facts)


def imitating(backend, target):
    return replace(backend, device=backend.device.imitating(target))


def new_engine(file, backend, *, draft_file=None, **options):
    return Engine(file, backend, config_of(backend, **options), draft_file=draft_file)


def new_placement(file, backend, **options):
    return Placement(file, backend, config_of(backend, **options))


def new_plan(file, backend, *, ahead=()):
    return Plan(file, backend, config_of(backend), ahead=ahead)


def logits_of(engine, ids):
    return torch.from_numpy(engine.logits(ids))


def read_logits(runner, backbone, rows):
    download = runner.backend.download
    return torch.cat([torch.from_numpy(download(logits)()) for logits in runner.logits(backbone, rows)])


def set_free_memory(monkeypatch, free_memory):
    """Make `free_memory(backend)` answer for every back end and for the host."""
    for kind in KernelBackend, TritonBackend:
        monkeypatch.setattr(kind, "free_memory", free_memory)
    monkeypatch.setattr("ringlet.host.free_memory", lambda: free_memory(REFERENCE))


def empty(cache):
    """Drop every prefix of a prefix cache, so that whatever is not then free has leaked."""
    while cache.prefixes:
        cache._drop(cache.prefixes[-1])


class InstantGrammar:
    """The base of a test's grammar, whose masks are always ready."""

    mask_seconds = 0.0

    def ready(self, seconds):
        return True


class Late:
    """Allows even ids. Each mask is ready only after it has been asked for `looks` times."""

    mask_seconds = 1.0

    def __init__(self, looks):
        self._looks = self._left = looks

    def ready(self, seconds):
        self._left -= 1
        return self._left < 0

    def mask(self):
        assert self._left < 0
        return np.arange(256) % 2 == 0

    def accept(self, token):
        self._left = self._looks
