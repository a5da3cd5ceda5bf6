"""`ringlet explain`."""

from importlib.util import find_spec
from typing import Annotated

from typer import Option

from ringlet.cli.parameters import (
    CpuExperts,
    DeviceName,
    GpuLayers,
    KeyType,
    ModelName,
    TargetName,
    ValueType,
    find_target,
)
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.errors import DeviceError


def explain(
    model: ModelName,
    tokens: Annotated[
        int, Option("--tokens", min=1, max=1 << 16, metavar="N", help="Tokens per step; 1 is decode.")
    ] = 1,
    context: Annotated[
        int | None, Option("-c", "--context", min=1, metavar="N", help="Context length to budget for.")
    ] = None,
    cache_type_k: KeyType = None,
    cache_type_v: ValueType = None,
    device: DeviceName = "auto",
    gpu_layers: GpuLayers = None,
    n_cpu_moe: CpuExperts = None,
    imitate: TargetName = None,
) -> None:
    """Print a step's kernel launches, the fusions applied or declined, and the memory budget."""
    target = find_target(imitate)
    if target and not find_spec("triton"):
        raise DeviceError("--as needs Triton; run `pip install triton`.")

    from dataclasses import replace

    from ringlet.device import absent_gpu, pick_device
    from ringlet.explain import explain as explain_step
    from ringlet.hub import locate_model
    from ringlet.settings import read_settings
    from ringlet.weights import WeightFile

    with clean_exit_on_signals():
        settings = read_settings(
            {"cache_type_k": cache_type_k, "cache_type_v": cache_type_v, "n_cpu_moe": n_cpu_moe}
        )
        chosen = pick_device(device, settings)
        if target:
            name = f"{chosen.name} as {target.name}"
            chosen = replace(absent_gpu(target), place=chosen.place, name=name, settings=settings)
        file = WeightFile(locate_model(model))
        print(*explain_step(file, chosen, tokens=tokens, context=context, gpu_layers=gpu_layers), sep="\n")
