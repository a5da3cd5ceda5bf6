"""Lists the models of `--models-dir`, as llama-server names them."""

from collections.abc import Iterator
from pathlib import Path

from ringlet.gguf.parts import PART_NAME
from ringlet.hub.catalog.entry import Entry
from ringlet.hub.choice import runnable_files


def folder_models(folder: Path) -> Iterator[Entry]:
    """`X.gguf` is the model X. A subfolder's only model takes its name; several are SUBFOLDER/X."""
    for file in _models_in(folder):
        yield Entry(_name(file), "models_dir", file)
    for subfolder in folder.glob("[!.]*/"):
        files = _models_in(subfolder)
        for file in files:
            name = _printable(subfolder.name) + (f"/{_name(file)}" if len(files) > 1 else "")
            yield Entry(name, "models_dir", file)


def _models_in(folder: Path) -> list[Path]:
    files = map(folder.joinpath, runnable_files(file.name for file in folder.glob("[!.]*")))
    return [file for file in files if file.is_file()]


def _name(file: Path) -> str:
    return _printable(part["prefix"] if (part := PART_NAME.fullmatch(file.name)) else file.stem)


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()  # A file's name may be any bytes, but JSON's text may not.
