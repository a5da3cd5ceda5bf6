"""The parameters that more than one command takes."""

from typing import Annotated

from typer import Argument, Option

from ringlet.errors import InputError
from ringlet.settings import CACHE_TYPE_NAMES
from ringlet.targets import TARGETS, Target

ModelName = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A GGUF file; owner/repo[:QUANT] or owner/repo/FILE.gguf on the Hugging Face hub; "
        "or a safetensors checkpoint (folder or hub name), converted to Q8_0 once.",
    ),
]
DeviceName = Annotated[str, Option("--device", metavar="DEVICE", help="Run on auto, cpu, cuda or cuda:N.")]
GpuLayers = Annotated[
    int | None,
    Option(
        "-ngl",
        "--gpu-layers",
        min=0,
        metavar="N",
        help="Layers to run on the GPU; the rest run on the CPU.  [default: what fits]",
    ),
]
CpuExperts = Annotated[
    int | None,
    Option("-ncmoe", "--n-cpu-moe", min=0, metavar="N", help="Run the first N layers' experts on the CPU."),
]
Threads = Annotated[
    int | None, Option("-t", "--threads", min=1, metavar="N", help="CPU threads.  [default: one per core]")
]
_TYPES = f"{', '.join(CACHE_TYPE_NAMES)}.  [default: f16]"
KeyType = Annotated[
    str | None, Option("-ctk", "--cache-type-k", metavar="TYPE", help=f"KV cache type for keys: {_TYPES}")
]
ValueType = Annotated[
    str | None, Option("-ctv", "--cache-type-v", metavar="TYPE", help=f"KV cache type for values: {_TYPES}")
]
SpecType = Annotated[
    str | None,
    Option(
        metavar="TYPE", help="Speculative decoding: none, mtp, lookup or model.  [default: mtp, else lookup]"
    ),
]
SpecDraftMax = Annotated[
    int | None, Option(min=0, metavar="N", help="Maximum draft tokens per step.  [default: 15]")
]
DraftModel = Annotated[
    str | None, Option("-md", "--model-draft", metavar="MODEL", help="Draft model for speculative decoding.")
]
TargetName = Annotated[
    str | None,
    Option("--as", metavar="TARGET", help=f"Choose kernels as for this GPU: {', '.join(TARGETS)}."),
]


def find_target(name: str | None) -> Target | None:
    if name is not None and name not in TARGETS:
        raise InputError(f"There is no target {name!r}. Choose one of {', '.join(TARGETS)}.")
    return TARGETS[name] if name else None
