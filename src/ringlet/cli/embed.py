"""`ringlet embed`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ringlet.cli.adapters import Adapters, adapter_scales
from ringlet.cli.engine_flags import BATCHING, DISK_CACHE, PICTURES, SPECULATIVE, engine_flags
from ringlet.cli.parameters import ModelName
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.cli.text_input import clean_text, read_text
from ringlet.config import EngineConfig
from ringlet.errors import InputError


@engine_flags(without=(*BATCHING, *DISK_CACHE, *PICTURES, *SPECULATIVE))
def embed(
    model: ModelName,
    texts: Annotated[
        list[str] | None,
        Argument(metavar="[TEXT]...", help="The texts.  [default: the piped lines]", show_default=False),
    ] = None,
    file: Annotated[
        Path | None, Option("-f", "--file", metavar="FILE", help="A UTF-8 file with a text on each line.")
    ] = None,
    dimensions: Annotated[
        int | None, Option(min=1, metavar="N", help="Keep the first N dimensions.  [default: all]")
    ] = None,
    normalize: Annotated[bool, Option(help="Scale each vector to a length of 1.")] = True,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut a text that is longer than the context.")
    ] = False,
    lora: Adapters = None,
    *,
    config: EngineConfig,
) -> None:
    """Print the embedding of each text, as a JSON array on a line."""
    inputs = [*(texts or ()), *_lines(read_text(file) if file else "")]
    if not (texts or file or sys.stdin.isatty()):
        inputs = _lines(clean_text(sys.stdin.buffer.read(), "The piped text"))
    if not inputs:
        raise InputError("There is no text to embed. Give texts as arguments, in a file (-f), or by a pipe.")

    from ringlet.llm.loaded_model import LoadedModel
    from ringlet.llm.model import Model

    with clean_exit_on_signals(), Model(LoadedModel(model, config, lora=adapter_scales(lora))) as loaded:
        vectors = loaded.embed(inputs, dimensions=dimensions, normalize=normalize, truncate=truncate)
    for vector in vectors:
        print(json.dumps(vector.tolist()))


def _lines(text: str) -> list[str]:
    """Keep blank lines, so that each line of the output belongs to the same line of the input."""
    return text.split("\n") if text else []
