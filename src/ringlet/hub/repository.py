"""Lists and downloads a Hugging Face repository's files. Offline, it falls back on the download cache.

The client's errors bring its HTTP library with them, so they are imported late, and `ringlet list` is spared.
"""

from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from ringlet.convert.files import CONFIG, WEIGHT_FILES, is_optional, vocabulary_files, weight_files
from ringlet.errors import ModelError
from ringlet.gguf import part_names
from ringlet.hub.download import download
from ringlet.progress import note

_INCOMPLETE = "Name a repository that holds a complete model to run or convert."


class Repository:
    def __init__(self, name: str, *, typed_as: str, bar: type | None = None) -> None:
        """`bar` is a subclass of `tqdm` that shows the downloads."""
        self.name, self._bar = name, bar
        self._downloads: dict[str, Path] | None = None  # set only when the hub is unreachable
        try:
            listing = huggingface_hub.HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # the client lets its HTTP library's errors through
            self._downloads = earlier_downloads(name)
            if not self._downloads:
                raise _hub_error(error, typed_as) from error
            self.files = list(self._downloads)
        else:
            self.files = [sibling.rfilename for sibling in listing.siblings or []]
            self._revision = listing.sha

    def fetch_model(self, file: str) -> Path:
        """Download a GGUF file, or all parts of a split one. Nothing is downloaded if a part is missing."""
        parts = part_names(file)
        if missing := [part for part in parts if part not in self.files]:
            choices = ", ".join(sorted(name for name in self.files if name.lower().endswith(".gguf")))
            remedy = f"Choose one of: {choices}." if choices else "Check the name."
            raise self.missing_error(missing[0], remedy)
        paths = [self._fetch(part) for part in parts]
        return paths[0]

    def _fetch(self, file: str) -> Path:
        from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

        if self._downloads:
            return self._downloads[file]
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self._revision)
        if isinstance(cached, str):
            return Path(cached)
        note(f"Downloading {self.name}/{file}...")
        try:
            return download(self.name, file, self._bar)
        except GatedRepoError as error:
            raise _hub_error(error, self.name) from error
        except RemoteEntryNotFoundError as error:
            raise ModelError(
                f"The hub lists {self.name}/{file} but does not serve it. "
                "If HF_ENDPOINT names a mirror, try another; otherwise try again later."
            ) from error
        except Exception as error:
            raise ModelError(
                f"Downloading {self.name}/{file} failed ({_summary(error)}). "
                "Check the connection and the free disk space, then try again."
            ) from error

    @property
    def has_checkpoint(self) -> bool:
        has_weights = any(file in WEIGHT_FILES or file.endswith(".safetensors") for file in self.files)
        return CONFIG in self.files and has_weights

    def require_checkpoint(self) -> None:
        if not self.has_checkpoint:
            raise self.missing_error("checkpoint", _INCOMPLETE)

    def fetch_checkpoint(self) -> Path:
        """Download the files that the converter reads, and return their folder."""
        self.require_checkpoint()
        needed = [CONFIG, *vocabulary_files(self.files), *weight_files(self.files, self._fetch)]
        if missing := [file for file in needed if file not in self.files]:
            raise self.missing_error(missing[0], _INCOMPLETE)
        # The small files come first, so that a download whose weights are all there is complete.
        paths = {file: self._fetch(file) for file in (*filter(is_optional, self.files), *needed)}
        folder = paths[CONFIG].parent
        if elsewhere := [file for file in needed if paths[file] != folder / file]:
            raise self.missing_error(f"{elsewhere[0]} of the revision of its config", _INCOMPLETE)
        return folder

    def missing_error(self, thing: str, remedy: str) -> ModelError:
        if self._downloads:
            return ModelError(
                f"The hub cannot be reached, and the downloads from {self.name} include no {thing}. "
                f"Connect and try again. {remedy}"
            )
        return ModelError(f"{self.name} has no {thing}. {remedy}")


def earlier_downloads(name: str) -> dict[str, Path]:
    """Map each file to its newest copy in the download cache, which has a snapshot for each revision."""
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    return {
        file.relative_to(snapshot).as_posix(): file
        for snapshot in sorted(snapshots.glob("*"), key=lambda folder: folder.stat().st_mtime_ns)
        for file in snapshot.rglob("*")
        if file.is_file()
    }


def _hub_error(error: Exception, name: str) -> ModelError:
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return ModelError(f"{name} is gated. Accept its terms on the hub, then log in with `hf auth login`.")
    if isinstance(error, RepositoryNotFoundError | HFValidationError):
        return ModelError(
            f"{name} does not exist, on this disk or on the hub. "
            "Check the name; for a private repository, log in with `hf auth login`."
        )
    return ModelError(
        f"{name} does not exist on this disk, and the hub cannot be reached ({_summary(error)}). "
        "Check the name and the connection."
    )


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
