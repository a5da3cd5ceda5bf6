"""`ringlet pull`, `list`, `rm` and `ps`."""

import hashlib
import io
import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

from typer import Argument, Option

from ringlet.cli.flag_groups import option
from ringlet.cli.serve_router import ModelsDir, checked_folder
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.cli.terminal import harmless
from ringlet.errors import InputError
from ringlet.progress import note

_SOURCES = {"ollama": "Ollama", "cache": "hub", "models_dir": "folder"}


def pull(
    model: Annotated[
        str, Argument(metavar="MODEL", help="owner/repo[:QUANT] on the hub, or its page's URL.")
    ],
    as_json: Annotated[
        bool, Option("--json", help="Print progress as lines of JSON, as Ollama does.")
    ] = False,
) -> None:
    """Download a model from the Hugging Face hub, and print its path."""
    from ringlet.hub.locate import download_model

    with clean_exit_on_signals():
        if as_json:
            _print_status("pulling manifest")
            download_model(model, _json_bar())
            _print_status("success")
        else:
            print(download_model(model))


def list_(models_dir: ModelsDir = None) -> None:
    """List the models on this machine."""
    from ringlet.hub.catalog import list_models
    from ringlet.hub.catalog.downloads import unfinished_downloads

    rows = [
        (
            name,
            _size(entry.size),
            _SOURCES[entry.source],
            f"{datetime.fromtimestamp(entry.modified):%Y-%m-%d}",
        )
        for name, entry in list_models(checked_folder(models_dir)).items()
    ]
    _print_table(("NAME", "SIZE", "SOURCE", "MODIFIED"), rows)
    for repository, file, size in unfinished_downloads():
        note(
            harmless(
                f"{_size(size)} of {repository} is an unfinished download. Pull it again, or delete {file}"
            )
        )


def rm(models: Annotated[list[str], Argument(metavar="MODEL...", help="Names from `ringlet list`.")]) -> None:
    """Delete downloaded models."""
    from ringlet.hub.catalog import find_model, list_models
    from ringlet.hub.catalog.removal import check_removable, is_conversion, remove_model

    listed, chosen = list_models(), {}
    for name in models:
        if not (entry := find_model(listed, name, guess=False)):
            raise InputError(f"{name} names no single model on this machine. See `ringlet list`.")
        check_removable(entry)
        chosen[entry.name] = entry
    for name, entry in chosen.items():
        print(f"Deleted {harmless(name)}, which frees {_size(remove_model(entry))}.")
        if is_conversion(entry):
            note(f"Its checkpoint stays in the hub's cache: `hf cache rm model/{entry.repository}`.")


def ps(
    url: Annotated[str, Option("--url", metavar="URL", help="The server to ask.")] = "http://127.0.0.1:8080",
    api_key: Annotated[
        str | None, option(metavar="KEY", help="The server's API key.  [default: RINGLET_API_KEY]")
    ] = None,
) -> None:
    """List the models that a running server has loaded."""
    from http.client import HTTPException
    from urllib.request import ProxyHandler, Request, build_opener

    key = api_key or os.environ.get("RINGLET_API_KEY", "").partition(",")[0].strip()
    url = (url if "://" in url else f"http://{url}").removesuffix("/").removesuffix("/v1")
    try:
        request = Request(f"{url}/api/ps", headers={"x-api-key": key})
        with build_opener(ProxyHandler({})).open(request, timeout=30) as answer:
            rows = [*map(_ps_row, json.load(answer)["models"])]
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        cause = getattr(error, "reason", error)
        raise InputError(
            f"Cannot ask {url} ({cause}). Start `ringlet serve`, or check --url and the key."
        ) from None
    _print_table(("NAME", "SIZE", "ON GPU", "CONTEXT", "UNTIL"), rows)


def _ps_row(model: dict[str, Any]) -> tuple[str, ...]:
    end, share = datetime.fromisoformat(model["expires_at"]), model["size_vram"] / max(model["size"], 1)
    until = "evicted" if (end - datetime.now(UTC)).days > 365 else f"{end.astimezone():%Y-%m-%d %H:%M}"
    return model["name"], _size(model["size"]), f"{share:.0%}", str(model["context_length"]), until


def _print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    for row in titles, *rows:
        print(harmless("   ".join(map(str.ljust, row, widths)).rstrip()))


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"


def _print_status(status: str, **fields: object) -> None:
    print(json.dumps({"status": status, **fields}), flush=True)


def _json_bar() -> type:
    from huggingface_hub.utils.tqdm import tqdm

    class JsonBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            quiet = {"disable": False, "name": None, "file": io.StringIO(), "leave": True}
            super().__init__(*arguments, **options | quiet)  # type: ignore[no-untyped-call]

        def display(self, *arguments: Any, **options: Any) -> None:
            digest = hashlib.sha256(str(self.desc).encode()).hexdigest()  # Clients keep a bar for each.
            amounts = {"total": int(self.total or 0), "completed": int(self.n)}
            _print_status(f"pulling {digest[:12]}", digest=f"sha256:{digest}", **amounts)

    return JsonBar
