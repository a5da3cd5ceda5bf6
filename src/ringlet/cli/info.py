"""`ringlet info`."""

import re
from typing import Annotated

from typer import Option

from ringlet.cli.parameters import DeviceName, KeyType, ModelName, ValueType
from ringlet.cli.signals import clean_exit_on_signals

_CONTROLS = re.compile(
    r"[\x00-\x1f\x7f-\x9f]"
)  # control characters, by which a file could drive the terminal
_CONTEXT_HELP = "Context length in tokens to size the memory for.  [default: as trained]"


def info(
    model: ModelName,
    context: Annotated[
        int | None,
        Option("-c", "--context", min=1, max=1 << 40, metavar="N", help=_CONTEXT_HELP),
    ] = None,
    device: DeviceName = "auto",
    cache_type_k: KeyType = None,
    cache_type_v: ValueType = None,
) -> None:
    """Print a model's architecture, types, rotation and size, and the memory that a context needs."""
    from ringlet.device import pick_device
    from ringlet.hub import locate_model
    from ringlet.info import describe
    from ringlet.settings import read_settings
    from ringlet.weights import WeightFile

    with clean_exit_on_signals():
        settings = read_settings({"cache_type_k": cache_type_k, "cache_type_v": cache_type_v})
        chosen = pick_device(device, settings)
        facts = list(describe(WeightFile(locate_model(model)), chosen, context))
    for label, value in facts:
        print(label.ljust(16), _CONTROLS.sub(" ", value), flush=True)
