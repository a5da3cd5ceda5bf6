"""Picks the GGUF file that `owner/repo:QUANT` refers to."""

import re
from collections.abc import Iterable

from ringlet.errors import ModelError
from ringlet.gguf.parts import PART_NAME, part_names
from ringlet.hub.repository import Repository

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")

# Projectors and draft models cannot run alone. "mtp-" leads a draft model's name; "-mtp" marks a full model.
_COMPANION = re.compile(
    r"(^|[-._/])(mmproj|projector|draft|drafter|dspark|dflash|eagle3?)[-._/]|(^|/)mtp[-/]", re.IGNORECASE
)


def runnable_files(files: Iterable[str]) -> list[str]:
    """List the GGUF models among `files`. A split model is listed by its first part."""
    models = (file for file in files if file.lower().endswith(".gguf") and not _COMPANION.search(file))
    return sorted({part_names(file)[0] for file in models})


def has_gguf(repository: Repository, quant: str | None) -> bool:
    return any(not quant or _has_part(file, quant) for file in runnable_files(repository.files))


def choose_gguf(repository: Repository, quant: str | None) -> str:
    files = runnable_files(repository.files)
    wanted = (quant,) if quant else DEFAULT_QUANTS
    for name in wanted:
        if len(matches := files_of_quant(files, name)) > 1:
            raise ModelError(
                f"{repository.name} has several {name} files. "
                f"Add /FILE to choose one of: {', '.join(matches)}."
            )
        if matches:
            return matches[0]
    if not quant and len(files) == 1:
        return files[0]
    raise repository.missing_error(
        f"{' or '.join(wanted)} file", f"Add :QUANT or /FILE to choose one of: {', '.join(files)}."
    )


def files_of_quant(files: Iterable[str], quant: str) -> list[str]:
    """List the matches, or only the one whose name all others extend: X-Q2_0 rather than X-Q2_0-mtp."""
    fields = {
        file: set(re.split(r"[-./]", PART_NAME.sub(r"\g<prefix>-split.gguf", file)))
        for file in files
        if _has_part(file, quant)
    }
    bases = [file for file in fields if all(fields[file] <= others for others in fields.values())]
    return bases[:1] or [*fields]


def _has_part(file: str, quant: str) -> bool:
    """Match `quant` as a whole field of the name: Q8_0 is in model_Q8_0, Q2_0 not in PQ2_0 or Q2_0_g64."""
    start = r"(^|[-./]|_(?=[a-z]+\d))"
    return re.search(rf"{start}{re.escape(quant)}[-./]", file, re.IGNORECASE) is not None
