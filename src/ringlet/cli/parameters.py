"""The parameters that more than one command takes."""

from typing import Annotated

import typer

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A GGUF file; owner/repo[:QUANT] or owner/repo/FILE.gguf on the Hugging Face hub; "
        "or a safetensors checkpoint (folder or hub name), converted to Q8_0 once.",
    ),
]
DeviceName = Annotated[str, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:N.")]
