"""The flags of `ringlet serve` that say where it listens, and who may call it."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

from ringlet.cli.flag_groups import option
from ringlet.cli.text_input import read_text
from ringlet.errors import InputError

if TYPE_CHECKING:
    from ringlet.server.access import AccessPolicy


class HttpSettings(NamedTuple):
    access: "AccessPolicy"
    port: int
    prefix: str
    page: bool


def http_flags(
    host: Annotated[str, Option(metavar="ADDRESS", help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="Port to listen on; 0 takes a free one.")
    ] = 8080,
    api_prefix: Annotated[str, option(metavar="PATH", help="Serve every route under this path.")] = "",
    ui: Annotated[bool, Option(help="Serve the chat page.")] = True,
    api_key: Annotated[
        list[str] | None,
        option(
            metavar="KEYS",
            help="API keys, comma-separated or repeated.  [default: RINGLET_API_KEY, LLAMA_API_KEY]",
        ),
    ] = None,
    api_key_file: Annotated[
        list[Path] | None,
        option(metavar="FILE", help="A file of API keys, one per line; # starts a comment."),
    ] = None,
    cors_origins: Annotated[
        str, option(metavar="SITES", help="Origins that CORS allows: comma-separated, localhost, apps or *.")
    ] = "",
    cors_methods: Annotated[str, Option(metavar="NAMES", help="Methods that CORS allows.")] = "*",
    cors_headers: Annotated[str, Option(metavar="NAMES", help="Headers that CORS allows.")] = "*",
) -> HttpSettings:
    keys = _keys(api_key or [], api_key_file or [])
    prefix = f"/{api_prefix.strip('/')}".removesuffix("/")
    if not re.fullmatch(r"(/[\w.~@:+-]+)*", prefix):
        raise InputError(f"--api-prefix cannot be {api_prefix!r}; give a path such as /llm.")

    from ringlet.server.access import AccessPolicy

    origins = [origin.removesuffix("/") for origin in _listed(cors_origins)]
    access = AccessPolicy(keys, origins, host, _listed(cors_methods.upper()), _listed(cors_headers))
    return HttpSettings(access, port, prefix, ui)


def _listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _keys(given: list[str], files: list[Path]) -> list[str]:
    """Collect the API keys. The variables are read here, since Typer would split them at spaces."""
    given = given or [*filter(None, map(os.environ.get, ("RINGLET_API_KEY", "LLAMA_API_KEY")))][:1]
    lines = [line.strip() for file in files if file.name for line in read_text(file).split("\n")]
    keys = _listed(",".join(given)) + [line for line in lines if line and not line.startswith("#")]
    if not keys and (given or files):
        raise InputError(
            "The API key is empty. Give one, or leave out its flag or variable to serve without."
        )
    return keys
