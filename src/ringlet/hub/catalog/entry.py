"""`Entry`: one model on this machine."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ringlet.gguf import part_names
from ringlet.hub.projectors import Scan, projectors_beside


@dataclass(frozen=True)
class Entry:
    name: str
    source: Literal["ollama", "cache", "models_dir", "preset"]
    path: Path | None  # None for a preset's hub name, which its first load downloads
    flags: tuple[str, ...] = ()  # for `ringlet serve`, each as --flag=value
    aliases: tuple[str, ...] = ()

    @property
    def repository(self) -> str:
        """The `owner/repo` of a model in the hub's cache, and otherwise empty."""
        return "/".join(self.name.partition(":")[0].split("/")[:2]) if self.source == "cache" else ""

    @property
    def parts(self) -> list[Path]:
        return [*map(self.path.with_name, part_names(self.path.name))] if self.path else []

    def has_projector(self, scan: Scan) -> bool:
        """Whether a projector is named or lies beside the model. Only loading shows that it suits."""
        if "--no-mmproj" in self.flags:
            return False
        named = any(flag.startswith("--mmproj=") for flag in self.flags)
        return named or bool(self.path and projectors_beside(self.path, scan))

    @property
    def size(self) -> int:
        with suppress(OSError):
            return sum(part.stat().st_size for part in self.parts)
        return 0

    @property
    def modified(self) -> float:
        with suppress(OSError):
            return self.path.stat().st_mtime if self.path else 0.0
        return 0.0
