"""Measures the tokens/s that a model loses behind the router, beside the same model served alone.

    python -m benchmarks.router_cost MODEL.gguf [FLAGS OF ringlet serve]

The two servers take turns, so that a drift of the machine's speed falls on both.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import psutil

from tests.support.routing import Routed, routing

MAX_LOSS = {1: 0.03, 32: 0.05}  # by the number of streams


def tokens_per_second(server: Routed, streams: int, tokens: int) -> float:
    """Time whole requests. The client parses no event, so that it is never the bottleneck."""

    def stream(seed: int) -> None:
        body = {"model": "m", "prompt": "1, 2,", "max_tokens": tokens, "seed": seed, "cache_prompt": False}
        with closing(HTTPConnection(server.url.removeprefix("http://"))) as client:
            client.request("POST", "/v1/completions", json.dumps(body | {"stream": True, "ignore_eos": True}))
            assert b'"finish_reason": "length"' in (events := client.getresponse().read()), events[-300:]

    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(stream, range(streams)))
    return streams * tokens / (time.perf_counter() - start)


def compare(alone: Routed, routed: Routed, streams: int, tokens: int, rounds: int) -> bool:
    router, rates = psutil.Process(routed.process.pid), {alone: list[float](), routed: list[float]()}
    before = sum(router.cpu_times()[:2])
    for number in range(rounds):
        for server in (alone, routed) if number % 2 else (routed, alone):
            rates[server].append(tokens_per_second(server, streams, tokens))
    cost = (sum(router.cpu_times()[:2]) - before) / (rounds * streams * tokens)
    losses = [1 - behind / plain for plain, behind in zip(rates[alone], rates[routed], strict=True)]
    plain, behind = map(median, rates.values())
    print(
        f"{streams} at once: {plain:,.1f} tokens/s alone, {behind:,.1f} routed; "
        f"a loss of {median(losses):.1%} ({min(losses):.1%} to {max(losses):.1%}); "
        f"{1e6 * cost:.0f} µs of the router's CPU time for each token",
        flush=True,
    )
    return median(losses) < MAX_LOSS[streams]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=256, help="of each reply")
    parser.add_argument("--rounds", type=int, default=7)
    args, given = parser.parse_known_args()
    flags = ["--device=auto", "-c", "16384", "-np", "32", "--spec-type=none", *given]
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        Path(second, "m.gguf").symlink_to(args.model.absolute())
        with routing(Path(second), f"--models-dir={second}", *flags) as routed:
            routed.post("/models/load", model="m").raise_for_status()
            with routing(Path(first), f"--model={args.model}", *flags) as alone:
                print(f"{args.model.name} on {alone.http.get('/props').json()['hardware']}", flush=True)
                passed = True
                for streams in MAX_LOSS:
                    for server in alone, routed, alone, routed:  # These rounds compile the kernels.
                        tokens_per_second(server, streams, 8)
                    passed &= compare(alone, routed, streams, args.tokens, args.rounds)
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
