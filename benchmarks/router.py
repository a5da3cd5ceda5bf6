"""Soaks a router that has three scripted models and room for two, and times a listing of 200.

    python -m benchmarks.router

Each model starts its reply with its own name, so text from the wrong model shows. One is killed midway.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.soak import MALFORMED, MAX_GROWTH, PATHS, read_metrics, text_of
from tests.support.routing import Routed, routing, write_speaker
from tests.support.scripted import SENTENCE, WORDS
from tests.support.serving import HELLO, wait_until

MODELS = "red", "green", "blue"
PHASE = 200  # requests for which two of the models get nearly all
MAX_LISTING_SECONDS = 1


def one_request(routed: Routed, number: int) -> str:
    chance = random.Random(number)
    path, luck = chance.choice([*PATHS, "/api/chat", "/completion"]), chance.random()
    model = MODELS[(number // PHASE + (2 if chance.random() < 0.005 else chance.randrange(2))) % 3]
    if luck < 0.1:
        status = routed.http.post(path, content=chance.choice(MALFORMED)).status_code
        return "refused" if status == 400 else f"FAULT: status {status} for a malformed body"
    leaves, text = luck < 0.3, ""
    body = {"model": model, "prompt": "\n", "input": HELLO, "messages": HELLO}
    with routed.http.stream("POST", path, json=body | {"stream": leaves or chance.random() < 0.5}) as reply:
        if leaves and reply.status_code == 200:
            return "cancelled"
        for line in reply.iter_lines():
            if f"The process of {model} ended" in line:
                return f"lost with {model}"
            if line.startswith(("{", "data: {")):
                match event := json.loads(line.removeprefix("data: ")):
                    case {"done": _, "message": {"content": piece}} | {"id_slot": _, "content": piece}:
                        text += piece
                    case _:
                        text += text_of(event)
    wanted = SENTENCE.replace(WORDS[0], model)
    return "answered" if text == wanted else f"FAULT: status {reply.status_code}, or wrong text"


def kill_while_replying(routed: Routed, model: str) -> str:
    """Kill a model during a reply of the benchmark's own, which must then end with an error."""
    body = {"model": model, "prompt": "a", "stream": True}
    with routed.http.stream("POST", "/v1/completions", json=body) as reply:
        next(lines := reply.iter_lines())
        routed.process_of(model).kill()
        told = any(f"The process of {model} ended" in line for line in lines)
    return f"lost with {model}" if told else "FAULT: a killed model's reply ended with no error"


def soak(routed: Routed, requests: int, clients: int) -> bool:
    outcomes, sizes, killed = Counter[str](), [], MODELS[requests // 2 // PHASE % 3]
    with ThreadPoolExecutor(clients) as pool:
        for half in range(requests // 2), range(requests // 2, requests):
            results = pool.map(lambda number: one_request(routed, number), half)
            if sizes:
                outcomes[kill_while_replying(routed, killed)] += 1
            outcomes.update(results)
            sizes.append(read_metrics(routed.http)["process_resident_memory_bytes"])
    wait_until(lambda: not read_metrics(routed.http)["requests_routed"])
    growth = sizes[1] - sizes[0]
    print(
        f"{dict(outcomes)}; killed {killed}; the router grew by {growth / 2**20:.1f} MiB in the second half"
    )
    allowed = {"answered", "cancelled", "refused", f"lost with {killed}"}
    return growth <= MAX_GROWTH and outcomes.keys() <= allowed


def listing_seconds(routed: Routed, folder: Path, count: int) -> float:
    """Return the time of the second /api/tags."""
    for number in range(count - len(MODELS)):
        (folder / f"copy{number}.gguf").hardlink_to(folder / f"{MODELS[0]}.gguf")
    assert len(routed.http.get("/api/tags").json()["models"]) == count
    start = time.perf_counter()
    routed.http.get("/api/tags")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        for model in MODELS:
            write_speaker(home / f"models/{model}.gguf", model)
        with routing(home, f"--models-dir={home}/models", "--models-max=2", "--spec-type=none") as routed:
            routed.http.timeout = 300
            passed = soak(routed, args.requests, args.clients)
            print(f"{(home / 'router.log').read_text().count('] Context ')} loads")
            seconds = listing_seconds(routed, home / "models", 200)
            print(f"Listing 200 models again: {seconds:.2f} s")
    raise SystemExit(not passed or seconds >= MAX_LISTING_SECONDS)


if __name__ == "__main__":
    main()
