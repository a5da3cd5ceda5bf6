"""Runs one reply and prints it: formatted in a terminal, and else exactly as the model wrote it."""

import sys
from contextlib import closing, suppress

from ringlet.cli.terminal import harmless, print_stream
from ringlet.llm.driver import Driver
from ringlet.llm.generation import Generation
from ringlet.llm.loaded_model import LoadedModel
from ringlet.llm.options import GenerationParams
from ringlet.progress import note, progress
from ringlet.text import Prompt


def write_reply(model: LoadedModel, prompt: Prompt, params: GenerationParams) -> Generation:
    """Print a reply, and then its speed. In a chat, Ctrl-C ends the reply early."""
    driver = model.driver
    with driver.generating([prompt], params) as (generation,), suppress(KeyboardInterrupt):
        if not sys.stdout.isatty():
            print_stream(driver.pieces(generation))
        else:
            _read_prompt(driver, generation)
            if prompt.parser:
                _print_formatted(driver, generation)
            else:
                print_stream(map(harmless, driver.pieces(generation)))
    if generation.finish_reason == "length" and len(generation.tokens) != params.max_tokens:
        note(f"The reply filled the context of {model.context} tokens. Raise -c for a longer one.")
    note(_speed(generation))
    return generation


def _read_prompt(driver: Driver, generation: Generation) -> None:
    """Show a progress bar if the prompt takes more than one step."""

    def unread() -> int:
        return 0 if generation.finish_reason else generation.prompt_tokens - generation.processed_tokens

    driver.advance()
    if unread():
        with progress(f"Reading {generation.prompt_tokens:,} tokens", unread()) as advance:
            while before := unread():
                driver.advance()
                advance(before - unread())


def _print_formatted(driver: Driver, generation: Generation) -> None:
    from ringlet.cli.chat.markdown import MarkdownStream

    blocks, index = generation.blocks, 0
    while index < len(blocks) or not generation.finish_reason:
        if index == len(blocks):
            driver.advance()
            continue
        block, shown = blocks[index], 0
        if index:
            print()
        index += 1
        with closing(MarkdownStream(thinking=block.kind == "thinking")) as stream:
            while True:
                stream.write("".join(block.pieces[shown:]))
                shown = len(block.pieces)
                if generation.finish_reason or index < len(blocks):
                    break
                driver.advance()
    if generation.error:
        raise generation.error


def _speed(generation: Generation) -> str:
    """Format the speed line. The first token comes from prefill, so the decode rate omits it."""
    drawn = len(generation.tokens)
    read = generation.prompt_tokens - generation.cached_tokens
    prompt = _rate(read if drawn or generation.finish_reason else 0, generation.prefill_seconds)
    reply = _rate(drawn - 1, generation.decode_seconds)
    request = generation.request
    drafts = f"; drafts: {request.accepted} of {request.drafted} accepted" if request.drafted else ""
    return f"prompt: {generation.prompt_tokens} tokens{prompt}; reply: {drawn} tokens{reply}{drafts}"


def _rate(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:.1f} tokens/s" if tokens > 0 and seconds > 0 else ""
