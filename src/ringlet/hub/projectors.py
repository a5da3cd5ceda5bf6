"""Finds the projector (`mmproj`) that belongs to a model, among the files beside it."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from ringlet.gguf.parts import PART_NAME

Scan = Callable[[Path, Path], tuple[list[str], int]]

_TYPE = re.compile(r"(?<![a-z0-9])(?:ud-)?(?:[a-z]?q\d\w*|b?f16|fp16|f32|[mn][xv]fp4\w*)(?![a-z0-9])")
_TYPES = "f16", "bf16", "q8_0"  # the preferred ones, in order


def projectors_of(model: str, files: Iterable[str], *, only_model: bool) -> list[str]:
    """List the projectors that may be a model's, the likeliest first. All are paths under one folder.

    They lie in its folder or at the top. Unless it is the `only_model`, their names must not name another.
    """
    path, own = PurePosixPath(model), name_words(model)

    def belongs(file: PurePosixPath) -> bool:
        is_projector = (
            "mmproj" in file.name.lower() and file.suffix.lower() == ".gguf" and file.name[0] != "."
        )
        return (
            is_projector
            and file.parent in (path.parent, PurePosixPath())
            and (only_model or name_words(file.name) <= own)
        )

    def rank(file: PurePosixPath) -> tuple[object, ...]:
        kind = _type_of(file.name)
        place = (_TYPES.index(kind) if kind in _TYPES else len(_TYPES),)
        return -len(file.parts), -len(name_words(file.name) & own), kind != _type_of(path.name), *place, file

    return [str(file) for file in sorted(filter(belongs, map(PurePosixPath, files)), key=rank)]


def scan_folders(top: Path, folder: Path) -> tuple[list[str], int]:
    """Return the projectors in the two folders, as paths under `top`, and the number of models there."""
    files = [file.relative_to(top).as_posix() for each in {top, folder} for file in each.glob("[!.]*")]
    ggufs = {file for file in files if file.lower().endswith(".gguf")}
    projectors = [file for file in ggufs if "mmproj" in file.lower()]
    return projectors, len({*map(name_words, ggufs.difference(projectors))})


def projectors_beside(model: Path, scan: Scan = scan_folders) -> list[Path]:
    """Look in the model's folder and, in a download from the hub, in the repository's top folder.

    A caller with many models passes a `scan` that is cached, so that each folder is read once.
    """
    snapshot = next((folder for folder in model.parents if folder.parent.name == "snapshots"), None)
    top = snapshot or model.parent
    files, models = scan(top, model.parent)
    alone = bool(snapshot) or models == 1
    return [top / file for file in projectors_of(model.relative_to(top).as_posix(), files, only_model=alone)]


def name_words(file: str) -> frozenset[str]:
    """Return the words of a file's name that tell one model from another."""
    name = PART_NAME.sub(r"\g<prefix>", PurePosixPath(file).name).lower()
    return frozenset(re.findall(r"[^\W_]+", _TYPE.sub("", name))) - {"mmproj", "model", "gguf"}


def _type_of(name: str) -> str:
    return "".join(_TYPE.findall(name.lower())[-1:])
