"""Downloads a file into the hub's cache, so that one that was stopped goes on from its last byte.

The hub's client deletes what it has when it is stopped. So the file's content is fetched here, to the blob in
which the client looks for it, and the client then only links it into a snapshot.
"""

import hashlib
import re
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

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
    """Append to what an earlier run left. If that proves damaged, as after a power cut, start over."""
    partial = blob.with_suffix(".incomplete")
    with partial.open("a+b") as file:
        for start in file.tell(), 0:
            file.truncate(start := min(start, size))
            file.seek(start)
            http_get(
                url, file, resume_size=start, expected_size=size, headers=build_hf_headers(),
                displayed_filename=title, tqdm_class=bar,
            )  # fmt: skip
            file.seek(0)
            if not start or hashlib.file_digest(file, "sha256").hexdigest() == blob.name:
                break
    partial.replace(blob)
