"""Resolves a model's name to files on disk. A local path takes precedence over a hub name.

The hub's client is slow to import, so a GGUF file on disk does without it.
"""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ringlet.convert import FILE_TYPES
from ringlet.convert.files import ADAPTER_CONFIG, CONFIG, WEIGHT_FILES
from ringlet.errors import ModelError
from ringlet.hub.names import plain_name
from ringlet.hub.projectors import projectors_of
from ringlet.progress import note

if TYPE_CHECKING:
    from ringlet.hub.repository import Repository

_HUB_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]+)|/(?P<file>.+\.gguf))?",
    re.ASCII | re.IGNORECASE,
)


def locate_model(name: str | os.PathLike[str], *, projector: bool = False) -> Path:
    """Return the GGUF file for a path or hub name, downloading or converting it if needed.

    With `projector`, a download also brings the repository's projector, which then lies beside the model.
    """
    path = local_path(name)
    if path.exists() and not path.is_dir():
        return path
    from ringlet.hub.conversions import converted

    if path.is_dir():
        return converted(_checked_checkpoint(path), str(path.resolve()))
    folder, _, quant = str(path).rpartition(":")
    if folder and Path(folder, CONFIG).is_file():
        return converted(_checked_checkpoint(Path(folder)), str(Path(folder).resolve()), _file_type(quant))
    parts = _HUB_NAME.fullmatch(plain_name(name)) if isinstance(name, str) else None
    if parts is None or _is_mistyped_file(path, parts):
        raise ModelError(f"{path} does not exist. Check the path, or name a hub model as owner/repo[:QUANT].")
    return download_model(parts[0], projector=projector)


def locate_projector(name: str) -> Path:
    """Return a projector, given its path or `owner/repo/FILE.gguf`."""
    parts = _HUB_NAME.fullmatch(plain_name(name))
    if (path := local_path(name)).is_file():
        return path
    if not (parts and parts["file"]) or _is_mistyped_file(path, parts):
        raise ModelError(
            f"{path} is no file. Check the projector's path, or name it as owner/repo/FILE.gguf."
        )
    return download_model(parts[0], projector=False)


def hub_name(name: str) -> str:
    """Return a name in its plain form, or raise if it is none of the hub's."""
    if not _HUB_NAME.fullmatch(plain := plain_name(name)):
        raise ModelError(
            f"{name} is not a hub name. Give owner/repo[:QUANT]. "
            "For a model of Ollama's library run `ollama pull`, and Ringlet will find it."
        )
    return plain


def download_model(name: str, bar: type | None = None, *, projector: bool = True) -> Path:
    """Return the GGUF file for a hub name, which is never taken as a path. `bar` is as for `Repository`."""
    from ringlet.hub.choice import choose_gguf, has_gguf
    from ringlet.hub.conversions import converted
    from ringlet.hub.repository import Repository

    parts = _HUB_NAME.fullmatch(hub_name(name))
    assert parts
    repository = Repository(parts["repository"], typed_as=parts[0], bar=bar)
    if parts["file"]:
        return _fetch(repository, parts["file"], projector)
    converts = repository.has_checkpoint and (parts["quant"] or "").upper() in FILE_TYPES
    if has_gguf(repository, parts["quant"] if converts else None):
        return _fetch(repository, choose_gguf(repository, parts["quant"]), projector)
    repository.require_checkpoint()
    file_type = parts["quant"] and _file_type(parts["quant"])
    return converted(repository.fetch_checkpoint(), repository.name, file_type)


def locate_checkpoint(name: str) -> Path:
    """Return the folder of a checkpoint, given its path or hub name."""
    from ringlet.hub.repository import Repository

    path = local_path(name)
    if path.exists():
        return _checked_checkpoint(path)
    parts = _HUB_NAME.fullmatch(name)
    if parts is None or parts["repository"] != name or name.lower().endswith(".gguf"):
        raise ModelError(f"{path} does not exist. Check the path, or name a hub checkpoint as owner/repo.")
    return Repository(name, typed_as=name).fetch_checkpoint()


def local_path(name: str | os.PathLike[str]) -> Path:
    if name == "":
        raise ModelError("The model's name is empty. Give a path, or a hub name as owner/repo.")
    return Path(os.path.expanduser(name))  # noqa: PTH111 (`Path.expanduser` raises for an unknown user)


def _fetch(repository: "Repository", file: str, projector: bool) -> Path:
    path = repository.fetch_model(file)
    for companion in projectors_of(file, repository.files, only_model=True)[:1] if projector else ():
        try:
            repository.fetch_model(companion)
        except ModelError as error:
            note(f"The model will not see pictures. {error}")
    return path


def _is_mistyped_file(path: Path, parts: re.Match[str]) -> bool:
    """Detect a missing local file such as `models/x.gguf`, whose path also parses as a hub name."""
    if parts["file"]:
        return path.parent.is_dir()
    return not parts["quant"] and path.suffix.lower() == ".gguf"


def _file_type(quant: str) -> str:
    if quant.upper() not in FILE_TYPES:
        raise ModelError(
            f"Ringlet cannot convert a checkpoint to {quant}. Choose one of {', '.join(FILE_TYPES)}."
        )
    return quant.upper()


def _checked_checkpoint(folder: Path) -> Path:
    weights = [*folder.glob("*.safetensors"), *filter(Path.exists, map(folder.joinpath, WEIGHT_FILES))]
    if (folder / CONFIG).is_file() and weights:
        return folder
    if (folder / ADAPTER_CONFIG).is_file():
        raise ModelError(f"{folder} is an adapter. Name its base model, and give this folder to --lora.")
    raise ModelError(
        f"{folder} is not a checkpoint. Name a folder that holds config.json and the model's weights, "
        "or run a GGUF file by its own path."
    )
