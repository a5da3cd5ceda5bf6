"""The flags of `ringlet serve` that name its model, adapters and template."""

import os
from typing import Annotated, NamedTuple

from typer import Argument, Option

from ringlet.cli.adapters import Adapters, adapter_scales
from ringlet.cli.flag_groups import option
from ringlet.cli.generation_flags import TemplateFile, TemplateText, template_flags
from ringlet.errors import InputError


class ModelSource(NamedTuple):
    """These are arguments of `LoadedModel`."""

    model: str  # empty if none is named
    lora: dict[str, float]
    template: str | None


def model_flags(
    model: Annotated[
        str | None,
        Argument(
            metavar="MODEL",
            help="A GGUF file, hub name or checkpoint. With none, all models on this machine are offered.",
            show_default=False,
        ),
    ] = None,
    path: Annotated[str | None, option("-m", "--model", metavar="MODEL", help="The model to serve.")] = None,
    repo: Annotated[
        str | None, option("-hf", "--hf-repo", metavar="REPO", help="Serve owner/repo[:QUANT] from the hub.")
    ] = None,
    hf_file: Annotated[
        str | None, option(metavar="FILE", help="The GGUF file to use from --hf-repo.")
    ] = None,
    hf_token: Annotated[
        str | None, option(metavar="TOKEN", help="Access token for the hub.  [default: HF_TOKEN]")
    ] = None,
    offline: Annotated[bool, Option(help="Use only what was downloaded before.")] = False,
    lora: Adapters = None,
    lora_init_without_apply: Annotated[
        bool, Option("--lora-init-without-apply", help="Load the adapters, each with a scale of 0.")
    ] = False,
    chat_template: TemplateText = None,
    chat_template_file: TemplateFile = None,
) -> ModelSource:
    if repo and hf_file:
        repo = f"{repo.partition(':')[0]}/{hf_file}"
    names = [name for name in (model, path, repo) if name]
    if len(names) > 1 or ("" in (model, path, repo) and not names):
        raise InputError("Name one model: as MODEL, or with -m or -hf.")
    _configure_hub(hf_token, offline)
    adapters = {path: 0.0 if lora_init_without_apply else x for path, x in adapter_scales(lora).items()}
    return ModelSource("".join(names), adapters, template_flags(chat_template, chat_template_file))


def _configure_hub(token: str | None, offline: bool) -> None:
    """Set the hub client's variables, which the processes of replicas and ranks inherit."""
    if token:
        os.environ["HF_TOKEN"] = token
    if offline:
        from huggingface_hub import constants

        os.environ["HF_HUB_OFFLINE"] = "1"
        constants.HF_HUB_OFFLINE = True  # The client reads that variable only when it is imported.
