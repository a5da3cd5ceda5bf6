"""Caches the GGUF conversion of each checkpoint until the checkpoint's files change."""

import hashlib
import re
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import constants

from ringlet.convert import convert
from ringlet.convert.checkpoint import METADATA_FILES

_TYPE = "Q8_0"


def converted(checkpoint: Path, *, origin: str) -> Path:
    """Return the cached Q8_0 conversion. Each `origin` (hub name or absolute path) keeps only its latest."""
    label = re.sub(r"[^\w.-]", "-", Path(origin).name)
    folder = Path(constants.HF_ASSETS_CACHE, "ringlet", "converted", _digest(origin))
    target = folder / f"{label}-{_fingerprint(checkpoint)}-{_TYPE}.gguf"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        convert(checkpoint, target, type=_TYPE)
        for outdated in set(folder.glob(f"*-{_TYPE}.gguf")) - {target}:
            outdated.unlink(missing_ok=True)
    return target


def _fingerprint(checkpoint: Path) -> str:
    """Hash the files' sizes and mtimes. Hashing their contents would take as long as loading them."""
    files = sorted(f for f in checkpoint.iterdir() if f.name in METADATA_FILES or f.suffix == ".safetensors")
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return _digest([version("ringlet"), stamps])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
