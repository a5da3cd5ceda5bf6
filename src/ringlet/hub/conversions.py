"""Caches the GGUF conversion of each checkpoint until the checkpoint's files change."""

import hashlib
import re
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import constants

from ringlet.convert import projector_path
from ringlet.convert.files import CONFIG, files_in, is_optional, read_json, vocabulary_files, weight_files

_BERTS = "bert", "roberta", "xlm-roberta", "nomic_bert", "modernbert"
_REVISION = 2  # Raise this when the converter writes another file for the same checkpoint.


def converted(checkpoint: Path, origin: str, file_type: str | None = None) -> Path:
    """Return the cached conversion. An `origin` (hub name or absolute path) keeps its latest of each type."""
    file_type = file_type or _default_type(checkpoint)
    label = re.sub(r"[^\w.-]", "-", Path(origin).name)
    folder = _folder(origin)
    stem = f"{label}-{_fingerprint(checkpoint)}"
    target = folder / f"{stem}-{file_type}.gguf"
    if not target.exists():
        from ringlet.convert import convert

        folder.mkdir(parents=True, exist_ok=True)
        convert(checkpoint, target, type=file_type)
        for outdated in set(folder.glob("*.gguf")) - set(folder.glob(f"*{stem}-*")):
            outdated.unlink(missing_ok=True)
    return target


def conversions_of(origin: str) -> dict[str, Path]:
    """Map each type to the cached conversion of a hub name or an absolute path."""
    files = {*_folder(origin).glob("[!.]*.gguf")}
    return {file.stem.rpartition("-")[2]: file for file in files - {*map(projector_path, files)}}


def _default_type(checkpoint: Path) -> str:
    """BERTs are small, and Q8_0 would move their vectors away from those that other programs have stored."""
    return "F16" if read_json(checkpoint / CONFIG).get("model_type") in _BERTS else "Q8_0"


def _folder(origin: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "ringlet", "converted", _digest(origin))


def _fingerprint(checkpoint: Path) -> str:
    """Hash the files' sizes and mtimes. Hashing their contents would take as long as loading them."""
    names = files_in(checkpoint)
    needed = {CONFIG, *vocabulary_files(names), *weight_files(names, checkpoint.joinpath)}
    stats = {name: (checkpoint / name).stat() for name in names if name in needed or is_optional(name)}
    stamps = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return _digest([version("ringlet"), _REVISION, stamps])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
