"""`ringlet convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ringlet.cli.signals import clean_exit_on_signals
from ringlet.errors import InputError
from ringlet.progress import note


def convert(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A transformers checkpoint: a folder or owner/repo.")
    ],
    out: Annotated[Path, Argument(metavar="OUT.gguf", help="The GGUF file to write.")],
    type: Annotated[
        str,
        Option(
            "--type",
            metavar="TYPE",
            help="Weight type: F32, F16, BF16, Q8_0, Q6_K, Q5_K_M, Q4_K_M, Q4_0 or Q2_0.",
        ),
    ] = "Q8_0",
    rotate: Annotated[
        int | None,
        Option(metavar="BLOCK", help="Hadamard-rotate the weights in blocks of this power of two."),
    ] = None,
) -> None:
    """Convert a transformers checkpoint to a GGUF file that llama.cpp also loads, and its projector."""
    from ringlet.convert import FILE_TYPES, projector_path
    from ringlet.convert import convert as write_converted
    from ringlet.hub import locate_checkpoint

    # Also checked here, so that a typo fails before the download.
    if type.upper() not in FILE_TYPES:
        raise InputError(f"Ringlet cannot convert to {type}. Choose one of {', '.join(FILE_TYPES)}.")
    if out.suffix.lower() != ".gguf":
        raise InputError(f"{out} does not end in .gguf. Give SOURCE first, then the GGUF file to write.")
    with clean_exit_on_signals():
        write_converted(locate_checkpoint(source), out, type=type.upper(), rotate=rotate)
    for file in filter(Path.exists, (projector_path(out), out)):
        note(f"Wrote {file} ({file.stat().st_size / 1e6:,.0f} MB).")
