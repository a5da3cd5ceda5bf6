"""`ringlet run`."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from ringlet.cli.adapters import Adapters, adapter_scales
from ringlet.cli.parameters import (
    CpuExperts,
    DeviceName,
    DraftModel,
    GpuLayers,
    KeyType,
    ModelName,
    SpecDraftMax,
    SpecType,
    Threads,
    ValueType,
)
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.cli.split import Split, run_if_follower, start_ranks
from ringlet.cli.terminal import piped_text, stdin_is_tty
from ringlet.errors import InputError


def run(
    model: ModelName,
    prompt: Annotated[
        str, Argument(metavar="PROMPT", help="The prompt. Piped text is appended.", show_default=False)
    ] = "",
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="The chat's system message.")] = None,
    max_tokens: Annotated[
        int | None,
        Option("-n", "--max-tokens", min=1, metavar="N", help="Maximum reply tokens.  [default: no limit]"),
    ] = None,
    context: Annotated[
        int | None, Option("-c", "--context", metavar="N", help="Context length.  [default: what fits]")
    ] = None,
    temp: Annotated[float | None, Option(metavar="T", help="Temperature; 0 is greedy.")] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Keep the K likeliest tokens; 0 is off.")] = None,
    top_p: Annotated[float | None, Option(metavar="P", help="Nucleus sampling mass; 1 is off.")] = None,
    min_p: Annotated[
        float | None, Option(metavar="P", help="Drop tokens under P times the top probability; 0 is off.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Random seed, for a repeatable reply.")] = None,
    lora: Adapters = None,
    device: DeviceName = "auto",
    gpu_layers: GpuLayers = None,
    n_cpu_moe: CpuExperts = None,
    threads: Threads = None,
    cache_type_k: KeyType = None,
    cache_type_v: ValueType = None,
    spec_type: SpecType = None,
    spec_draft_n_max: SpecDraftMax = None,
    model_draft: DraftModel = None,
    split: Split = 1,
) -> None:
    """Answer a prompt, or chat in the terminal when there is none.

    Sampling settings that are left out come from the file, else from llama.cpp's defaults.
    """
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw skips. Leave out one of them.")
    run_if_follower(split)
    prompt = "\n\n".join(filter(None, [prompt, piped_text()]))
    if not prompt and (raw or not stdin_is_tty()):
        raise InputError("There is no prompt. Give one after MODEL, or pipe one in.")

    from ringlet.cli.conversation import Conversation
    from ringlet.llm.options import Options, resolve_options
    from ringlet.llm.pipeline import Pipeline

    options = Options(
        max_tokens=max_tokens, temperature=temp, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed
    )
    resolve_options(options)  # refuses a bad option before any download
    conflicts = {"-ngl": gpu_layers, "--n-cpu-moe": n_cpu_moe, "--spec-type": spec_type, "-md": model_draft}
    with clean_exit_on_signals(), start_ranks(split, conflicts) as ranks:
        pipeline = Pipeline(
            model,
            device=device,
            context=context,
            gpu_layers=gpu_layers,
            lora=adapter_scales(lora),
            device_settings={
                "cache_type_k": cache_type_k,
                "cache_type_v": cache_type_v,
                "n_cpu_moe": n_cpu_moe,
                "threads": threads,
                "spec_type": spec_type,
                "spec_draft_n_max": spec_draft_n_max,
                "model_draft": model_draft,
            },
            ranks=ranks,
        )
        with closing(pipeline.driver):
            conversation = Conversation(pipeline, pipeline.settings(options), system)
            if raw:
                conversation.complete(prompt)
            elif prompt:
                conversation.answer(prompt)
            else:
                conversation.chat()
