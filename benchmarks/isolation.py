"""A plain stream's speed beside hostile requests, as a share of its speed beside as many plain ones.

    ringlet serve MODEL &
    python -m benchmarks.isolation

Each neighbour is a process that sends one request after another, at most one in `--period` seconds. Plain and
hostile rounds alternate, and the median ratio counts. It fails if any kind leaves the stream under 80%.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from itertools import count
from multiprocessing.synchronize import Event

import httpx

from benchmarks.hostile import CHAT, HELLO, KINDS
from benchmarks.serving import timed

MIN_SHARE = 0.8
Kind = Callable[[httpx.Client, int], str]


def plain(client: httpx.Client, number: int) -> str:
    client.post(CHAT, json={"messages": HELLO, "max_tokens": 16, "ignore_eos": True}).raise_for_status()
    return "survived"


def neighbour(url: str, kind: Kind, period: float, started: Event) -> None:
    with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
        started.set()
        for number in count(time.time_ns()):
            due = time.monotonic() + period
            kind(client, number)
            time.sleep(max(due - time.monotonic(), 0))


def rate_beside(kind: Kind, args: argparse.Namespace) -> float:
    starts = [multiprocessing.Event() for _ in range(args.neighbours)]
    processes = [
        multiprocessing.Process(target=neighbour, args=(args.url, kind, args.period, start))
        for start in starts
    ]
    try:
        for process, start in zip(processes, starts, strict=True):
            process.start()
            start.wait()
        with httpx.Client(base_url=args.url, timeout=300, trust_env=False) as client:
            body = {"prompt": "Once upon a time", "max_tokens": args.tokens, "ignore_eos": True, "seed": 0}
            reply = timed(client, "/v1/completions", **body)
        return reply.tokens / (reply.end - reply.start)
    finally:
        for process in processes:
            process.terminate()
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--period", type=float, default=0.0)
    for name, default in {"neighbours": 2, "tokens": 256, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("kinds", nargs="*", help=f"some of {', '.join(kind.__name__ for kind in KINDS)}")
    args, shares = parser.parse_args(), []
    for kind in (kind for kind in KINDS if not args.kinds or kind.__name__ in args.kinds):
        pairs = [(rate_beside(plain, args), rate_beside(kind, args)) for _ in range(args.rounds)]
        shares.append(statistics.median(beside / usual for usual, beside in pairs))
        usual, beside = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"{kind.__name__}: {shares[-1]:.0%} ({beside:.1f} tokens/s; {usual:.1f} beside plain)", flush=True
        )
    raise SystemExit(min(shares) < MIN_SHARE)


if __name__ == "__main__":
    main()
