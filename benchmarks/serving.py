"""A running server's speed over HTTP, to set beside `ringlet bench` on the same file.

    ringlet serve MODEL -c 65536 &
    python -m benchmarks.serving

`--fill` also sends a prompt that fills the whole context.
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx

from benchmarks.soak import read_metrics


class Timed(NamedTuple):
    start: float
    first: float  # when the first token was seen
    end: float
    tokens: int
    cached: int


def timed(client: httpx.Client, path: str, **body: Any) -> Timed:
    start, first, timings = time.perf_counter(), 0.0, {}
    with client.stream("POST", path, json=body | {"stream": True, "timings_per_token": True}) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {") and (timings := json.loads(line[6:])["timings"])["predicted_n"]:
                first = first or time.perf_counter()
    return Timed(
        start, first or time.perf_counter(), time.perf_counter(), timings["predicted_n"], timings["cache_n"]
    )


def decode_rate(client: httpx.Client, streams: int, tokens: int) -> float:
    """A reply may meet its end token early, so the rate counts the tokens that came."""

    def stream(seed: int) -> Timed:
        return timed(client, "/v1/completions", prompt="1, 2, 3, 4, 5, 6,", max_tokens=tokens, seed=seed)

    with ThreadPoolExecutor(streams) as pool:
        replies = list(pool.map(stream, range(streams)))
    return sum(r.tokens - 1 for r in replies) / (max(r.end for r in replies) - min(r.first for r in replies))


def follow_up(client: httpx.Client, depth: int) -> Timed:
    """The third turn of a conversation of about `depth` tokens."""
    words = random.Random().choices(["red", "green", "blue", "cat", "dog", "tree"], k=depth)
    tokens = client.post("/tokenize", json={"content": " ".join(words)}).json()["tokens"][:depth]
    messages = [
        {"role": "user", "content": client.post("/detokenize", json={"tokens": tokens}).json()["content"]}
    ]
    for _ in range(3):
        reply = timed(client, "/v1/chat/completions", messages=messages, max_tokens=1)
        messages += [{"role": "assistant", "content": "I see."}, {"role": "user", "content": "And then?"}]
    return reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    for name, default in {"tokens": 512, "streams": 32, "depth": 30_000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--fill", action="store_true")
    args = parser.parse_args()
    with httpx.Client(base_url=args.url, timeout=3600, trust_env=False) as client:
        props, compiled = client.get("/props").json(), read_metrics(client)["compile_seconds"]
        context = props["default_generation_settings"]["n_ctx"]
        print(
            f"{props['model_path']} on {props['hardware']}: context {context}, {props['total_slots']} slots"
        )
        for streams in 1, args.streams:
            print(f"{streams} at once: {decode_rate(client, streams, args.tokens):,.1f} tokens/s")
        reply = follow_up(client, args.depth)
        wait = 1e3 * (reply.first - reply.start)
        print(f"follow-up to {reply.cached:,} cached tokens: first token in {wait:.0f} ms")
        if args.fill:
            reply = timed(client, "/v1/completions", prompt=[100] * (context - 8))
            print(f"a full context: {reply.end - reply.start:.1f} s")
        print(f"compiling after it was ready: {read_metrics(client)['compile_seconds'] - compiled:.2f} s")


if __name__ == "__main__":
    main()
