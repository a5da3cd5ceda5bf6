"""Times a long conversation's next turn from `--cache-dir` after a reload, beside reading it anew.

    python -m benchmarks.resume MODEL [--folder DIR]

It resumes twice: with the files in the system's page cache, and with them dropped from it, which needs Linux.
It fails unless both are three times as fast as the prefill, and give its reply.
"""

import argparse
import os
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path

from ringlet.config import EngineConfig
from ringlet.engine import Engine, SamplingParams, SamplingRequest
from ringlet.llm.loaded_model import LoadedModel

MIN_SPEEDUP = 3
TURN = 40  # tokens that the next turn adds


def first_token(engine: Engine, prompt: list[int], *, cached: bool) -> tuple[float, SamplingRequest]:
    start = time.perf_counter()
    params, boundaries = SamplingParams(temperature=0), [len(prompt) - 1] if cached else None
    engine.run_until_done(request := engine.submit(prompt, params, max_tokens=1, boundaries=boundaries))
    return time.perf_counter() - start, request


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--folder", help="where the temporary cache goes")
    parser.add_argument("--tokens", type=int, default=30_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        options = {"context": args.tokens + 256, "max_num_seqs": 4, "spec_type": "none"}
        model = LoadedModel(args.model, EngineConfig.parse(cache_dir=folder, **options))
        chat = random.Random(0).choices(range(256), k=args.tokens + TURN)
        with closing(model.driver):
            engine = model.driver.open_engine()
            first_token(engine, chat[: args.tokens], cached=True)
            while engine.save_while_idle():
                pass
            first_token(engine, chat, cached=False)  # This compiles the steps, so that the next run does not.
            prefill, expected = first_token(engine, chat, cached=False)
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        size = sum(path.stat().st_size for path in files)
        print(f"{model.path.name} on {model.hardware}: {args.tokens:,} tokens, {size / 1e9:.2f} GB on disk")
        print(f"read anew: {prefill:.3f} s", flush=True)
        passed = True
        for place in "the page cache", "the disk":
            model.reload()
            if place == "the disk":
                drop_from_page_cache(files)
            with closing(model.driver):
                engine = model.driver.open_engine()
                for length in 1, TURN + 1:  # A server's warm-up would have compiled these steps.
                    first_token(engine, [0] * length, cached=False)
                seconds, request = first_token(engine, chat, cached=True)
            same = request.tokens == expected.tokens
            print(
                f"resumed from {place}: {seconds:.3f} s, {prefill / seconds:.1f} times as fast; "
                f"{request.num_cached_tokens:,} tokens cached; {'the same' if same else 'ANOTHER'} token",
                flush=True,
            )
            passed &= same and prefill / seconds >= MIN_SPEEDUP
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
