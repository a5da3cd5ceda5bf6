"""Many clients at once against a running server, some of which leave, send nonsense or are hostile.

    ringlet serve MODEL -c 512 --cache-ram 256 &   # too few pages for all at once, and a cache that fills
    python -m benchmarks.soak --url http://127.0.0.1:8080

Each request must repeat a word of its own, which a grammar enforces; so text in the wrong reply shows.
"""

import argparse
import json
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from benchmarks.hostile import KINDS

PATHS = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
MALFORMED = "{", "[]", "{}", '{"messages": 3, "prompt": {}, "input": 3}'
MAX_GROWTH = 64 << 20  # of the server's resident memory, over the second half


def read_metrics(client: httpx.Client) -> dict[str, float]:
    pairs = (line.rsplit(" ", 1) for line in client.get("/metrics").text.splitlines() if line[0] != "#")
    totals: dict[str, float] = defaultdict(float)
    for name, value in pairs:  # replicas differ by a label
        totals[name.removeprefix("ringlet_").partition("{")[0]] += float(value)
    return dict(totals)


def text_of(event: dict[str, Any]) -> str:
    """Of a whole answer or a streamed event, in any dialect."""
    match event:
        case {"choices": [{"text": text} | {"delta": {"content": text}} | {"message": {"content": text}}]}:
            return text
        case {"type": "response.output_text.delta", "delta": text} | {"delta": {"text": text}}:
            return text
        case {"content": [{"text": text}]} | {"output": [{"content": [{"text": text}]}]}:
            return text
    return ""


def one_request(client: httpx.Client, number: int, hostile_every: int) -> str:
    if hostile_every and number % hostile_every == 0:
        return KINDS[number // hostile_every % len(KINDS)](client, number)
    chance = random.Random(number)
    path, luck, word = chance.choice(PATHS), chance.random(), f"w{number}x" * chance.randint(1, 3)
    if luck < 0.1:
        status = client.post(path, content=chance.choice(MALFORMED)).status_code
        return "refused" if status == 400 else f"FAULT: status {status} for a malformed body"
    system, prompt = f"Topic {chance.randrange(4)}. " * 5, "Say it. " * chance.randint(1, 10) + word
    messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    leaves = luck < 0.3
    body = {"prompt": system + prompt, "input": messages, "messages": messages}
    streams = leaves or chance.random() < 0.5
    wishes = {"grammar": f'root ::= "{word}"' + "+" * leaves, "reasoning_effort": "none", "stream": streams}
    with client.stream("POST", path, json=body | wishes) as reply:
        if reply.status_code != 200:
            return f"FAULT: status {reply.status_code}"
        text, enough = "", chance.randrange(4)
        if leaves and not enough:
            return "cancelled"
        for line in reply.iter_lines():
            if line.startswith(("{", "data: {")):
                text += text_of(json.loads(line.removeprefix("data: ")))
            if leaves and len(text) >= enough:
                return "cancelled" if (word * len(text)).startswith(text) else "FAULT: wrong text"
    return "answered" if text == word else "FAULT: wrong text"


def soak(url: str, requests: int, clients: int, hostile_every: int = 0) -> tuple[Counter[str], float]:
    """The outcomes, and the bytes by which the server grew in the second half. A hang raises."""
    outcomes, sizes = Counter[str](), []
    with (
        httpx.Client(base_url=url, timeout=300, trust_env=False) as client,
        ThreadPoolExecutor(clients) as pool,
    ):
        for half in range(requests // 2), range(requests // 2, requests):
            outcomes.update(pool.map(lambda number: one_request(client, number, hostile_every), half))
            sizes.append(read_metrics(client).get("process_resident_memory_bytes", 0))
        limit = time.monotonic() + 60
        while any(map(read_metrics(client).get, ["pages_in_use", "requests_running", "requests_waiting"])):
            if time.monotonic() > limit:
                outcomes["FAULT: pages or slots are still held"] += 1
                break
            time.sleep(0.01)
    return outcomes, sizes[1] - sizes[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument(
        "--hostile-every", type=int, default=20, metavar="N", help="0 sends no hostile request"
    )
    args = parser.parse_args()
    outcomes, growth = soak(args.url, args.requests, args.clients, args.hostile_every)
    print(f"{dict(outcomes)}; the server grew by {growth / 2**20:.1f} MiB in the second half")
    raise SystemExit(growth > MAX_GROWTH or any(outcome.startswith("FAULT") for outcome in outcomes))


if __name__ == "__main__":
    main()
