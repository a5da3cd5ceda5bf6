"""`ringlet info`."""

import re
from typing import Annotated

from typer import Option

from ringlet.cli.engine_flags import PICTURES, engine_flags
from ringlet.cli.parameters import ModelName
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.config import EngineConfig

# By these control characters, a file could drive the terminal.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_CONTEXT_HELP = "Context length in tokens to size the memory for.  [default: as trained]"


@engine_flags(only=("device", "cache_type_k", "cache_type_v", *PICTURES))
def info(
    model: ModelName,
    context: Annotated[
        int | None,
        Option("-c", "--context", min=1, max=1 << 40, metavar="N", help=_CONTEXT_HELP),
    ] = None,
    *,
    config: EngineConfig,
) -> None:
    """Print a model's architecture, types, rotation and size, and the memory that a context needs."""
    from ringlet.backends.registry import open_backend
    from ringlet.hub import locate_model
    from ringlet.info import describe
    from ringlet.weights import WeightFile

    with clean_exit_on_signals():
        backend = open_backend(config)
        facts = list(describe(WeightFile(locate_model(model)), backend, config, context))
    for label, value in facts:
        print(label.ljust(16), _CONTROLS.sub(" ", value), flush=True)
