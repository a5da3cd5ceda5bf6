"""`ringlet serve` with no model, which offers all the models on this machine."""

import signal
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

from ringlet.backends.common.gpu_drivers import may_have_gpu
from ringlet.cli.flag_groups import option
from ringlet.cli.serve_http import HttpSettings
from ringlet.cli.signals import handling
from ringlet.config import EngineConfig
from ringlet.errors import InputError
from ringlet.progress import note

if TYPE_CHECKING:
    from ringlet.hub.catalog import Entry

ModelsDir = Annotated[
    Path | None, option(metavar="DIR", help="A folder of GGUF files, or of subfolders that hold them.")
]


class RouterSettings(NamedTuple):
    folder: Path | None = None
    preset: Path | None = None
    max_models: int = 4
    autoload: bool = True


class LaunchLine(NamedTuple):
    """The translated arguments of `ringlet serve`, which the models' processes inherit."""

    variables: list[str]
    words: list[str]
    own_flags: dict[str, int]


def router_flags(
    models_dir: ModelsDir = None,
    models_preset: Annotated[
        Path | None, option(metavar="FILE", help="An INI file with each model's flags.")
    ] = None,
    models_max: Annotated[
        int, Option(min=0, metavar="N", help="Maximum models loaded at once; 0 is no limit.")
    ] = 4,
    models_autoload: Annotated[bool, Option(help="Load a model when a request names it.")] = True,
) -> RouterSettings:
    return RouterSettings(models_dir, models_preset, models_max, models_autoload)


def checked_folder(folder: Path | None) -> Path | None:
    if folder and not (folder := folder.expanduser()).is_dir():
        raise InputError(f"{folder} is not a folder. Check --models-dir.")
    return folder


def _sees_gpu(device: str) -> bool:
    from ringlet.backends.webgpu.discovery import auto_may_take_adapter

    if device.partition(":")[0] not in ("auto", "cuda"):
        return device != "cpu"
    if device == "auto" and auto_may_take_adapter():
        return True
    if "torch" not in sys.modules and not may_have_gpu():
        return False
    import torch

    return torch.cuda.device_count() > 0


def serve_all(settings: RouterSettings, http: HttpSettings, line: LaunchLine, config: EngineConfig) -> None:
    import asyncio

    from ringlet.cli.presets import ROUTER_FLAGS, read_presets, with_presets
    from ringlet.hub.catalog import find_model, list_models
    from ringlet.server.errors import log_to_stderr
    from ringlet.server.launcher import bind_socket, server_for, url_of
    from ringlet.server.router.ollama_routes import OllamaRoutes
    from ringlet.server.router.pool import ModelPool
    from ringlet.server.router.registry import Registry
    from ringlet.server.router.routes import Router

    def command(entry: "Entry", beside_others: bool) -> list[str]:
        # Beside others a model must fit the GPU whole, or it would run on the CPU while they sit idle.
        whole = ["--gpu-layers=9999"] * (beside_others and has_gpu and config.gpu_layers is None)
        flags = [*whole, *line.variables, *entry.flags, *line.words]
        flags = [flag for flag in flags if not ROUTER_FLAGS.match(flag)]
        flags += [f"--model={entry.path}"] if entry.path else []
        return [sys.executable, "-P", "-m", "ringlet.cli.routed", "serve", *flags]

    has_gpu = _sees_gpu(config.device)
    folder = checked_folder(settings.folder)
    presets = read_presets(settings.preset.expanduser(), line.own_flags) if settings.preset else {}
    registry = Registry(lambda: with_presets(list_models(folder), presets))
    for name in presets.keys() - {"*"}:
        if not find_model(registry.models, name):
            note(f"The preset [{name}] names no model on this machine. Give it a `model` or an `hf-repo`.")
    router = Router(registry, ModelPool(command, settings.max_models), settings.autoload)
    access = replace(http.access, origins=http.access.origins or ("localhost", "apps"))
    routes = [*OllamaRoutes(router, bool(access.keys)).routes(), *router.routes()]
    server = server_for(routes, access, prefix=http.prefix, page=http.page)
    log_to_stderr()
    _raise_file_limit()

    async def run() -> None:
        for name, preset in presets.items():
            if preset.load_on_startup and (entry := find_model(registry.models, name)):
                router.pool.preload(entry)
        try:
            await server.serve([socket])
        finally:
            await router.pool.close()

    def stop(*_: object) -> None:
        server.should_exit = True

    with (
        closing(bind_socket(access.host, http.port)) as socket,
        handling(signal.SIGTERM, stop),
        handling(signal.SIGINT, stop),
    ):
        socket.listen()
        if not registry.models:
            note("There is no model on this machine yet. Run `ringlet pull`, or give --models-dir.")
        note(f"Serving {len(registry.models)} models at {url_of(socket)}{http.prefix}")
        asyncio.run(run())


def _raise_file_limit() -> None:
    """Each relayed request takes a second socket, so the usual 1,024 open files are too few."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
