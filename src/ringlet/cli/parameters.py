"""The parameters that more than one command takes."""

from typing import Annotated

from typer import Argument, Option

from ringlet.backends.common.targets import TARGETS, Target
from ringlet.errors import InputError

ModelName = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A GGUF file; owner/repo[:QUANT] or owner/repo/FILE.gguf on the Hugging Face hub; "
        "or a transformers checkpoint (folder or hub name), converted once to Q8_0 (a BERT to F16), "
        "or to :QUANT.",
    ),
]
TargetName = Annotated[
    str | None,
    Option("--as", metavar="TARGET", help=f"Choose kernels as for this GPU: {', '.join(TARGETS)}."),
]


def find_target(name: str | None) -> Target | None:
    if name is not None and name not in TARGETS:
        raise InputError(f"There is no target {name!r}. Choose one of {', '.join(TARGETS)}.")
    return TARGETS[name] if name else None
