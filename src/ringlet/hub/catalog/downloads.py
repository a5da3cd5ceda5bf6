"""Lists the GGUF files in the hub's cache, and the conversions of its checkpoints."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from ringlet.gguf import part_names
from ringlet.hub.catalog.entry import Entry
from ringlet.hub.choice import runnable_files
from ringlet.hub.conversions import conversions_of
from ringlet.hub.repository import earlier_downloads

_QUANT = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[A-Z]?Q\d\w*|B?F16|F32|MXFP4\w*))(?=[-./])", re.IGNORECASE)


def downloaded_models() -> Iterator[Entry]:
    for folder in Path(constants.HF_HUB_CACHE).glob("models--*--*"):
        repository = _repository(folder)
        for file_type, path in conversions_of(repository).items():
            yield Entry(f"{repository}:{file_type}", "cache", path)
        yield from _gguf_models(repository)


def unfinished_downloads() -> Iterator[tuple[str, Path, int]]:
    """Yield the repository, the file and its bytes for each download that is running or was stopped."""
    for file in sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*/blobs/*.incomplete")):
        with suppress(OSError):
            if size := file.stat().st_size:
                yield _repository(file.parents[1]), file, size


def _repository(folder: Path) -> str:
    return folder.name.removeprefix("models--").replace("--", "/", 1)


def _gguf_models(repository: str) -> Iterator[Entry]:
    """Name a file `owner/repo:QUANT`, or `owner/repo/FILE.gguf` if its type does not tell it apart."""
    paths = earlier_downloads(repository)
    whole = [file for file in runnable_files(paths) if all(part in paths for part in part_names(file))]
    quants = {file: "".join(_QUANT.findall(file)[-1:]).upper() for file in whole}
    counts = Counter(quants.values())
    for file, quant in quants.items():
        if quant and counts[quant] == 1:
            yield Entry(f"{repository}:{quant}", "cache", paths[file], aliases=(f"{repository}/{file}",))
        else:
            yield Entry(f"{repository}/{file}", "cache", paths[file])
