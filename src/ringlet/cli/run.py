"""`ringlet run`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ringlet.cli.adapters import Adapters, adapter_scales
from ringlet.cli.engine_flags import BATCHING, engine_flags
from ringlet.cli.flag_groups import flag_groups
from ringlet.cli.generation_flags import constraint_flags, reasoning_flags, sampling_flags, template_flags
from ringlet.cli.parameters import ModelName
from ringlet.cli.sampler_flags import sampler_flags
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.cli.split import Split, run_if_follower, start_ranks
from ringlet.cli.terminal import piped_text, stdin_is_tty
from ringlet.config import EngineConfig
from ringlet.errors import InputError

if TYPE_CHECKING:
    from ringlet.llm.options import Options
    from ringlet.text import ChatOptions


@engine_flags(without=BATCHING)
@flag_groups(
    options=sampling_flags,
    samplers=sampler_flags,
    template=template_flags,
    reasoning=reasoning_flags,
    constraint=constraint_flags,
)
def run(
    model: ModelName,
    prompt: Annotated[
        str, Argument(metavar="PROMPT", help="The prompt. Piped text is appended.", show_default=False)
    ] = "",
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="The chat's system message.")] = None,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A picture to show before the prompt. Repeats.")
    ] = None,
    history: Annotated[bool, Option(help="Keep the lines typed in a chat, for Up in later chats.")] = True,
    *,
    options: "Options",
    samplers: "Options",
    template: str | None,
    reasoning: "ChatOptions",
    constraint: "ChatOptions",
    lora: Adapters = None,
    split: Split = 1,
    config: EngineConfig,
) -> None:
    """Answer a prompt, or chat in the terminal when there is none.

    Sampling settings that are left out come from the file, else from llama.cpp's defaults.
    """
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw skips. Leave out one of them.")
    if raw and (template or any(value not in (None, {}) for value in reasoning.values())):
        raise InputError("--raw skips the chat template, so leave out the flags for it and for reasoning.")
    if raw and image:
        raise InputError("--image needs the chat template, which --raw skips. Leave out one of them.")
    run_if_follower(split)
    options |= samplers
    prompt = "\n\n".join(filter(None, [prompt, piped_text()]))
    if not prompt and (raw or not stdin_is_tty()):
        raise InputError("There is no prompt. Give one after MODEL, or pipe one in.")

    from ringlet.cli.chat.files import picture_part
    from ringlet.cli.chat.replies import write_reply
    from ringlet.cli.conversation import Conversation, user_content
    from ringlet.llm.loaded_model import LoadedModel

    pictures = [picture_part(path) for path in image or ()]
    with clean_exit_on_signals(), start_ranks(split, config) as ranks:
        loaded = LoadedModel(model, config, lora=adapter_scales(lora), template=template, ranks=ranks)
        with closing(loaded.driver):
            if pictures:
                loaded.require_sight()
            conversation = Conversation(loaded, options, reasoning | constraint, system, sys.stdout.isatty())
            if raw:
                write_reply(loaded, conversation.raw_prompt(prompt), conversation.params)
            elif prompt:
                question = {"role": "user", "content": user_content(pictures, prompt)}
                write_reply(loaded, conversation.prompt([question]), conversation.params)
            else:
                from ringlet.cli.chat.session import Session

                Session(conversation, pictures).run(history=history)
