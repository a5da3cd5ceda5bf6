"""Lists the models on this machine: in Ollama's store, in the hub's cache, and in a folder."""

from collections.abc import Mapping
from pathlib import Path

from ringlet.hub.catalog.downloads import downloaded_models
from ringlet.hub.catalog.entry import Entry
from ringlet.hub.catalog.folder import folder_models
from ringlet.hub.catalog.ollama_store import ollama_models
from ringlet.hub.choice import DEFAULT_QUANTS, files_of_quant
from ringlet.hub.names import plain_name

__all__ = ["Entry", "find_model", "list_models"]


def list_models(folder: Path | None = None) -> dict[str, Entry]:
    """Map each name to its model. Of two with the same name, the later source wins."""
    found = [*ollama_models(), *downloaded_models(), *(folder_models(folder) if folder else ())]
    return {entry.name: entry for entry in sorted(found, key=lambda entry: entry.name.lower())}


def find_model(models: Mapping[str, Entry], name: str, *, guess: bool = True) -> Entry | None:
    """Find a model by any spelling. With `guess`, `owner/repo[:QUANT]` picks a file as a download does."""
    if name in models:
        return models[name]
    wanted = plain_name(name).lower()
    spellings: dict[str, Entry] = {}
    for entry in sorted(models.values(), key=lambda entry: entry.source == "cache"):
        spellings |= {plain_name(each).lower(): entry for each in (entry.name, *entry.aliases)}
    if wanted in spellings:
        return spellings[wanted]
    repository, _, quant = wanted.partition(":")
    downloads = [entry for entry in models.values() if repository and entry.repository.lower() == repository]
    files = {
        spelling.removeprefix(f"{repository}/"): entry
        for spelling, entry in spellings.items()
        if spelling.startswith(f"{repository}/") and entry in downloads
    }
    for each in ([quant] if quant else map(str.lower, DEFAULT_QUANTS)) if guess else ():
        if named := spellings.get(f"{repository}:{each}"):
            return named
        if len(matches := files_of_quant(files, each)) == 1:
            return files[matches[0]]
    return downloads[0] if len(downloads) == 1 and not quant else None
