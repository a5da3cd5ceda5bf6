"""The parameters that more than one command takes."""

from typing import Annotated

import typer

from ringlet.errors import InputError
from ringlet.settings import CACHE_TYPE_NAMES
from ringlet.targets import TARGETS, Target

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A GGUF file; owner/repo[:QUANT] or owner/repo/FILE.gguf on the Hugging Face hub; "
        "or a safetensors checkpoint (folder or hub name), converted to Q8_0 once.",
    ),
]
DeviceName = Annotated[str, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:N.")]
GpuLayers = Annotated[
    int | None,
    typer.Option(
        "-ngl",
        "--gpu-layers",
        min=0,
        metavar="N",
        help="The other layers run on the CPU.  [default: what fits]",
    ),
]
CpuExperts = Annotated[
    int | None,
    typer.Option(
        "-ncmoe", "--n-cpu-moe", min=0, metavar="N", help="The first N layers' experts run on the CPU."
    ),
]
Threads = Annotated[
    int | None, typer.Option("-t", "--threads", min=1, metavar="N", help="On a CPU.  [default: its cores]")
]
_CACHE_HELP = f"{', '.join(CACHE_TYPE_NAMES)}.  [default: f16]"
KeyType = Annotated[
    str | None, typer.Option("-ctk", "--cache-type-k", metavar="TYPE", help=f"Of cached keys: {_CACHE_HELP}")
]
ValueType = Annotated[
    str | None, typer.Option("-ctv", "--cache-type-v", metavar="TYPE", help="Likewise of cached values.")
]
SpecType = Annotated[
    str | None,
    typer.Option(metavar="TYPE", help="Of drafts: none, mtp, lookup or model.  [default: mtp, else lookup]"),
]
SpecDraftMax = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="Most drafts in a step.  [default: 15]")
]
DraftModel = Annotated[
    str | None, typer.Option("-md", "--model-draft", metavar="MODEL", help="A small model that drafts.")
]
TargetName = Annotated[
    str | None, typer.Option("--as", metavar="TARGET", help=f"Take the choices of {', '.join(TARGETS)}.")
]


def find_target(name: str | None) -> Target | None:
    if name is not None and name not in TARGETS:
        raise InputError(f"There is no target {name!r}. Choose one of {', '.join(TARGETS)}.")
    return TARGETS[name] if name else None
