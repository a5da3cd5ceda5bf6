"""Assembles the commands, and prints each expected error as one line."""

import io
import sys
from typing import Annotated

import typer

import ringlet
from ringlet.cli.bench import bench
from ringlet.cli.check import check
from ringlet.cli.convert import convert
from ringlet.cli.embed import embed
from ringlet.cli.explain import explain
from ringlet.cli.info import info
from ringlet.cli.models import list_, ps, pull, rm
from ringlet.cli.perplexity import perplexity
from ringlet.cli.run import run
from ringlet.cli.serve import ServeCommand, serve
from ringlet.cli.terminal import print_error
from ringlet.errors import DeviceMemoryError, RingletError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run, embed, info, convert, perplexity, bench, check, explain, serve, pull, list_, rm, ps):
    summary = (command.__doc__ or "").partition("\n")[0]  # given explicitly, or Click would truncate it
    name = command.__name__.removesuffix("_")
    app.command(name, cls=ServeCommand if command is serve else None, short_help=summary)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ringlet {ringlet.__version__}")
        raise typer.Exit


@app.callback()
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
        app(prog_name="ringlet")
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
