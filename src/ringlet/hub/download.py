"""Downloads a file into the hub's cache, so that one that was stopped goes on from its last byte.

The hub's client deletes what it has when it is stopped. So the file's content is fetched here, to the blob in
which the client looks for it, and the client then only links it into a snapshot.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

from ringlet.progress import note

_SHA256 = re.compile("[0-9a-f]{64}")  # This is the ETag of every large file.


def download(repository: str, file: str, bar: type | None) -> Path:
    """Return the file's path in the cache. `bar` is a subclass of `tqdm`."""
    found = get_hf_file_metadata(hf_hub_url(repository, file))
    digest, size, fetched = found.etag or "", found.size or 0, False
    folder = repo_folder_name(repo_id=repository, repo_type="model")
    blob = Path(constants.HF_HUB_CACHE, folder, "blobs", digest)
    by_xet = size > constants.MAX_HTTP_DOWNLOAD_SIZE or constants.HF_XET_HIGH_PERFORMANCE
    if size and _SHA256.fullmatch(digest) and not by_xet:
        lock = Path(constants.HF_HUB_CACHE, ".locks", folder, f"{digest}.lock")  # The client takes it too.
        for path in blob, lock:
            path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if fetched := not blob.exists():
                _fetch(hf_hub_url(repository, file, revision=found.commit_hash), blob, size, file, bar)
    path = Path(hf_hub_download(repository, file, tqdm_class=bar))
    if fetched and not path.is_symlink():  # Where there are no links, the client has copied the blob.
        blob.unlink(missing_ok=True)
    return path


def _fetch(url: str, blob: Path, size: int, title: str, bar: type | None) -> None:
    """Go on from what an earlier run left. If that proves damaged, as after a power cut, start over.

    Some network file systems grant a lock to everyone. So each byte is written at its own offset, and not
    appended: two runs at once then write the same file.
    """
    (partial := blob.with_suffix(".incomplete")).touch()
    with partial.open("r+b") as file:
        if (start := file.seek(0, os.SEEK_END)) > size:
            start = file.truncate(size)
        while True:
            file.seek(start)
            http_get(
                url, file, resume_size=start, expected_size=size, headers=build_hf_headers(),
                displayed_filename=title, tqdm_class=bar,
            )  # fmt: skip
            file.seek(0)
            if not start or hashlib.file_digest(file, "sha256").hexdigest() == blob.name:
                break
            note(f"The earlier part of {title} is damaged, so the download starts over.")
            start = file.truncate(0)
    with suppress(FileNotFoundError):  # Another run has finished first.
        partial.replace(blob)
