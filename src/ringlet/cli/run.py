"""`ringlet run`."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from ringlet.cli.adapters import Adapters, adapter_scales
from ringlet.cli.engine_flags import BATCHING, engine_flags
from ringlet.cli.parameters import ModelName
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.cli.split import Split, run_if_follower, start_ranks
from ringlet.cli.terminal import piped_text, stdin_is_tty
from ringlet.config import EngineConfig
from ringlet.errors import InputError


@engine_flags(without=BATCHING)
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
    temp: Annotated[float | None, Option(metavar="T", help="Temperature; 0 is greedy.")] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Keep the K likeliest tokens; 0 is off.")] = None,
    top_p: Annotated[float | None, Option(metavar="P", help="Nucleus sampling mass; 1 is off.")] = None,
    min_p: Annotated[
        float | None, Option(metavar="P", help="Drop tokens under P times the top probability; 0 is off.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Random seed, for a repeatable reply.")] = None,
    lora: Adapters = None,
    split: Split = 1,
    *,
    config: EngineConfig,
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
    from ringlet.llm.loaded_model import LoadedModel
    from ringlet.llm.options import Options, resolve_options

    options = Options(
        max_tokens=max_tokens, temperature=temp, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed
    )
    resolve_options(options)  # refuses a bad option before any download
    with clean_exit_on_signals(), start_ranks(split, config) as ranks:
        loaded = LoadedModel(model, config, lora=adapter_scales(lora), ranks=ranks)
        with closing(loaded.driver):
            conversation = Conversation(loaded, loaded.generation_params(options), system)
            if raw:
                conversation.complete(prompt)
            elif prompt:
                conversation.answer(prompt)
            else:
                conversation.chat()
