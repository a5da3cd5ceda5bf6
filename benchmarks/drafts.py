"""Tokens/s with drafts and without, on a rewrite and on fresh prose. It needs a model with real weights.

    python -m benchmarks.drafts MODEL [--spec-type lookup] [-md SMALL_MODEL] [-n 256]

Runs alternate, and the best of each counts. Prompt reading and compiling are left out.
"""

import argparse
import inspect
import textwrap
from contextlib import closing

from ringlet.cli.report import markdown
from ringlet.config import EngineConfig
from ringlet.llm.generation import Generation
from ringlet.llm.loaded_model import LoadedModel
from ringlet.text import Prompt

SOURCE = inspect.getsource(textwrap.indent) + "\n\n" + inspect.getsource(textwrap.shorten)
PROMPTS = {
    "rewrite": f"```python\n{SOURCE}```\n\nRename `prefixed_lines` to `marked`. Write the whole file again.",
    "prose": "Write a story about a lighthouse keeper who finds a message in a bottle.",
}


def answer(model: LoadedModel, text: str, tokens: int) -> Generation:
    prompt = Prompt(model.chat_format.encode([{"role": "user", "content": text}]))
    settings = model.generation_params({"temperature": 0, "max_tokens": tokens})
    with model.driver.generating([prompt], settings) as (generation,):
        for _ in model.driver.pieces(generation):
            pass
    return generation


def speed(generation: Generation) -> float:
    return (len(generation.tokens) - 1) / generation.decode_seconds


def compare(
    both: tuple[LoadedModel, LoadedModel], text: str, tokens: int, repetitions: int
) -> dict[str, str]:
    runs = [[answer(each, text, tokens) for each in both] for _ in range(repetitions)]
    plain, drafted = (max(each, key=speed) for each in zip(*runs, strict=True))
    return {
        "tokens": str(len(drafted.tokens)),
        "plain": f"{speed(plain):.1f}",
        "with drafts": f"{speed(drafted):.1f}",
        "speed-up": f"{speed(drafted) / speed(plain):.2f}×",
        "accepted": f"{drafted.request.accepted} of {drafted.request.drafted}",
        "same text": "yes" if plain.tokens == drafted.tokens else "no",
    }


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("model")
    cli.add_argument("--spec-type", default="lookup")
    cli.add_argument("-md", "--model-draft")
    cli.add_argument("-n", type=int, default=256)
    cli.add_argument("-r", "--repetitions", type=int, default=2)
    args = cli.parse_args()
    wanted = {"spec_type": args.spec_type, "model_draft": args.model_draft}
    plain, drafting = (
        LoadedModel(args.model, EngineConfig.parse(context=2048, **settings))
        for settings in ({"spec_type": "none"}, wanted)
    )
    with closing(plain.driver), closing(drafting.driver):
        rows = [
            {"prompt": name} | compare((plain, drafting), text, args.n, args.repetitions)
            for name, text in PROMPTS.items()
        ]
    print(*markdown(rows, left=1), sep="\n")
