"""Assembles the commands, and prints each expected error as one line."""

import io
import sys
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Annotated

import typer

import ringlet
from ringlet.cli.terminal import print_error
from ringlet.errors import DeviceMemoryError, RingletError

# Each command's module and function. A start imports and builds only the one that it runs.
COMMANDS = {
    "run": "run:run",
    "embed": "embed:embed",
    "info": "info:info",
    "convert": "convert:convert",
    "perplexity": "perplexity:perplexity",
    "bench": "bench:bench",
    "check": "check:check",
    "explain": "explain:explain",
    "serve": "serve:serve",
    "pull": "models:pull",
    "list": "models:list_",
    "rm": "models:rm",
    "ps": "models:ps",
}


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in names:
        command = resolve_name(f"ringlet.cli.{COMMANDS[name]}")
        cls = resolve_name("ringlet.cli.serve:ServeCommand") if name == "serve" else None
        summary = (command.__doc__ or "").partition("\n")[0]  # given explicitly, or Click would truncate it
        app.command(name, cls=cls, short_help=summary)(command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ringlet {ringlet.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Run quantized language models (GGUF files) on a GPU or CPU."""


def run_app(*, memory_error_status: int = 1) -> None:
    """Run the command line. Typer itself handles usage errors and a closed pipe."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # a file's name may be any bytes
    try:
        build_app(COMMANDS.keys() & sys.argv[1:2] or COMMANDS)(prog_name="ringlet")
    except RingletError as error:
        print_error(str(error))
        if isinstance(error, DeviceMemoryError):
            sys.exit(memory_error_status)
    except MemoryError:
        print_error("Out of memory. Close other programs, or use a smaller model or context.")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print_error(
            f"{place}{error.strerror or error}. Check the path, its permissions and the free disk space."
        )
    sys.exit(1)
