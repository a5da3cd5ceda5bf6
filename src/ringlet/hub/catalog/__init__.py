"""Lists the models on this machine: in Ollama's store, in the hub's cache, and in a folder."""

from collections.abc import Mapping
from pathlib import Path

from ringlet.hub.catalog.downloads import downloaded_models
from ringlet.hub.catalog.entry import Entry
from ringlet.hub.catalog.folder import folder_models
from ringlet.hub.catalog.ollama_store import ollama_models
from ringlet.hub.choice import DEFAULT_QUANTS
from ringlet.hub.names import plain_name

__all__ = ["Entry", "find_model", "list_models"]


def list_models(folder: Path | None = None) -> dict[str, Entry]:
    """Map each name to its model. Of two with the same name, the later source wins."""
    found = [*ollama_models(), *downloaded_models(), *(folder_models(folder) if folder else ())]
    return {entry.name: entry for entry in sorted(found, key=lambda entry: entry.name.lower())}


def find_model(models: Mapping[str, Entry], name: str, *, guess: bool = True) -> Entry | None:
    """Find a model by any spelling. With `guess`, `owner/repo` picks among files as a download does."""
    if name in models:
        return models[name]
    wanted = plain_name(name).lower()
    spellings: dict[str, Entry] = {}
    for entry in sorted(models.values(), key=lambda entry: entry.source == "cache"):
        spellings |= {plain_name(each).lower(): entry for each in (entry.name, *entry.aliases)}
    for spelling in wanted, *(f"{wanted}:{quant.lower()}" for quant in DEFAULT_QUANTS if guess):
        if spelling in spellings:
            return spellings[spelling]
    files = [
        entry
        for entry in models.values()
        if entry.source == "cache" and "/".join(entry.name.partition(":")[0].split("/")[:2]).lower() == wanted
    ]
    return files[0] if len(files) == 1 else None
