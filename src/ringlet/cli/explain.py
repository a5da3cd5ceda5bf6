"""`ringlet explain`."""

from importlib.util import find_spec
from typing import Annotated

from typer import Option

from ringlet.cli.engine_flags import DISK_CACHE, PICTURES, engine_flags
from ringlet.cli.parameters import ModelName, TargetName, find_target
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.config import EngineConfig
from ringlet.errors import DeviceError


@engine_flags(without=("cache_ram", "max_prefill_tokens", "model_draft", *DISK_CACHE, *PICTURES))
def explain(
    model: ModelName,
    tokens: Annotated[
        int, Option("--tokens", min=1, max=1 << 16, metavar="N", help="Tokens per step; 1 is decode.")
    ] = 1,
    imitate: TargetName = None,
    *,
    config: EngineConfig,
) -> None:
    """Print a step's kernel launches, the fusions applied or declined, and the memory budget."""
    target = find_target(imitate)
    if target and not find_spec("triton"):
        raise DeviceError("--as needs Triton; run `pip install triton`.")

    from ringlet.backends.registry import imitating, open_backend
    from ringlet.explain import explain as explain_step
    from ringlet.hub import locate_model
    from ringlet.weights import WeightFile

    with clean_exit_on_signals():
        backend = open_backend(config)
        backend = imitating(backend, target) if target else backend
        file = WeightFile(locate_model(model), config=config)
        print(*explain_step(file, backend, config, tokens=tokens), sep="\n")
