"""Deletes a model from the hub's cache. Ollama's store and a user's folders are never touched."""

from pathlib import Path

from huggingface_hub import constants

from ringlet.convert import projector_path
from ringlet.errors import InputError
from ringlet.hub.catalog.entry import Entry
from ringlet.hub.choice import runnable_files
from ringlet.hub.projectors import projectors_of
from ringlet.hub.repository import earlier_downloads


def check_removable(entry: Entry) -> None:
    if entry.source == "ollama":
        raise InputError(f"{entry.name} is in Ollama's store, which Ringlet only reads. Use `ollama rm`.")
    if entry.source != "cache":
        raise InputError(f"{entry.name} is not a download of Ringlet's. Delete its file yourself.")


def is_conversion(entry: Entry) -> bool:
    return entry.parts[0].is_relative_to(Path(constants.HF_ASSETS_CACHE, "ringlet"))


def remove_model(entry: Entry) -> int:
    """Delete every downloaded revision of the model's files and projectors, and return the bytes freed."""
    check_removable(entry)
    if is_conversion(entry):
        files = [file for file in (entry.parts[0], projector_path(entry.parts[0])) if file.exists()]
        size = sum(file.stat().st_size for file in files)
        for file in files:
            file.unlink()
        return size
    # A snapshot's file links to a blob, which other revisions and repositories may share.
    cache = Path(constants.HF_HUB_CACHE)
    wanted = {_without_revision(file.relative_to(cache)) for file in entry.parts + _own_projectors(entry)}
    blobs = {file: file.resolve() for file in cache.glob("*/snapshots/*/**/*") if file.is_file()}
    chosen = {file for file in blobs if _without_revision(file.relative_to(cache)) in wanted}
    unshared = {blobs[file] for file in chosen} - {blobs[file] for file in blobs.keys() - chosen}
    sizes = {blob: blob.stat().st_size for blob in unshared if blob.is_relative_to(cache.resolve())}
    links = [link for link in cache.glob("*/blobs/*") if link.resolve() in sizes]
    for file in *chosen, *links, *sizes:
        file.unlink(missing_ok=True)
    return sum(sizes.values())


def _own_projectors(entry: Entry) -> list[Path]:
    """List the model's downloaded projectors that no other download from its repository may use."""
    paths = earlier_downloads(entry.repository)
    own, shared = set[str](), set[str]()
    for model in runnable_files(paths):
        users = own if paths.get(model) == entry.path else shared
        users.update(projectors_of(model, paths, only_model=True))
    return [paths[file] for file in own - shared]


def _without_revision(file: Path) -> tuple[str, ...]:
    """Drop the middle of REPOSITORY/snapshots/REVISION/FILE."""
    return file.parts[0], *file.parts[3:]
