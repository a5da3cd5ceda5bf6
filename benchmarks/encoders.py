"""Pictures and embeddings over HTTP, beside llama-server on the same files.

    python -m benchmarks.encoders pictures HuggingFaceTB/SmolVLM-256M-Instruct --peer llama.cpp/build/bin
    python -m benchmarks.encoders texts sentence-transformers/all-MiniLM-L6-v2 --peer llama.cpp/build/bin

`pictures` times the first token after a new 1,024 × 1,024 picture, and `texts` embeds 2,000 texts of 4 to 200
words. `--scale` also sends Ringlet ten times as much at once. `--library` also times sentence-transformers.
"""

import argparse
import base64
import io
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
from PIL import Image

from ringlet.backends.registry import open_backend
from ringlet.bench.peer import Peer
from ringlet.config import EngineConfig
from ringlet.hub import locate_checkpoint, locate_model
from ringlet.hub.projectors import projectors_beside

SIDE, BATCH, CLIENTS = 1024, 100, 4  # a picture's pixels; texts in a request; requests at once
WORDS = Path(__file__).with_name("perplexity.txt").read_text(encoding="utf-8").split()
Body = dict[str, Any]


def picture_requests(count: int, rng: random.Random) -> list[Body]:
    """Each picture is new, so that no cache helps."""

    def request() -> Body:
        blobs = np.random.default_rng(rng.getrandbits(64)).integers(0, 256, (24, 24, 3), np.uint8)
        Image.fromarray(blobs).resize((SIDE, SIDE)).save(file := io.BytesIO(), "JPEG", quality=90)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
        return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}

    return [request() for _ in range(count)]


def text_requests(count: int, rng: random.Random) -> list[Body]:
    texts = [" ".join(rng.choices(WORDS, k=round(4 * 50 ** rng.random()))) for _ in range(count)]
    return [{"input": texts[at : at + BATCH], "encoding_format": "base64"} for at in range(0, count, BATCH)]


@contextmanager
def serving(
    command: Sequence[str], environment: Mapping[str, str] | None
) -> Iterator[tuple[httpx.Client, int]]:
    """Start a server on a free port, and yield a client of it and its process id."""
    with closing(socket.create_server(("127.0.0.1", 0))) as probe:
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*command, "--port", str(port)], env=environment, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False) as client,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.HTTPError):
                    client.get("/health").raise_for_status()
                    break
                time.sleep(0.1)
            yield client, process.pid
        except httpx.HTTPError:
            log.seek(0)
            sys.stderr.write(log.read()[-2000:])
            raise
        finally:
            process.kill()


def send(client: httpx.Client, bodies: Sequence[Body]) -> tuple[float, int]:
    """Return the seconds until all are answered, and their prompts' tokens."""

    def tokens(body: Body) -> int:
        route = "/v1/embeddings" if "input" in body else "/v1/chat/completions"
        return int(client.post(route, json=body).raise_for_status().json()["usage"]["prompt_tokens"])

    with ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        total = sum(pool.map(tokens, bodies))
        return time.perf_counter() - start, total


def library(model: str, on_gpu: bool) -> Callable[[Sequence[Body]], tuple[float, int]]:
    """sentence-transformers at its best: all texts in one call, with no HTTP, and in fp16 on a GPU."""
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(str(locate_checkpoint(model)), device="cuda" if on_gpu else "cpu")
    encoder.max_seq_length = 512
    encoder = encoder.half() if on_gpu else encoder

    def run(bodies: Sequence[Body]) -> tuple[float, int]:
        start = time.perf_counter()
        encoder.encode([text for body in bodies for text in body["input"]], batch_size=256 if on_gpu else 32)
        return time.perf_counter() - start, 0

    return run


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["pictures", "texts"])
    parser.add_argument("model")
    parser.add_argument("--peer", type=Path, metavar="FOLDER", help="where llama-server is")
    parser.add_argument("--count", type=int, help="pictures or texts in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", action="store_true")
    parser.add_argument("--library", action="store_true")
    args, flags = parser.parse_known_args(argv)  # The other flags are Ringlet's.

    sees, path, rng = args.kind == "pictures", locate_model(args.model, projector=True), random.Random(0)
    make, count = picture_requests if sees else text_requests, args.count or (1 if sees else 2000)
    warm_up, rounds = make(1 if sees else count // 2, rng), [make(count, rng) for _ in range(args.rounds)]
    backend = open_backend(config := EngineConfig.parse())
    on_gpu = backend.info.is_accelerator

    def measure(name: str, run: Callable[[Sequence[Body]], tuple[float, int]]) -> float:
        run(warm_up)
        seconds, tokens = np.mean([*map(run, rounds)], 0)
        figure = f"first token after {1e3 * seconds:,.0f} ms" if sees else f"{count / seconds:,.0f} texts/s"
        print(
            f"{name} on {backend.info.name}: {figure}" + f", {tokens:,.0f} tokens" * bool(tokens), flush=True
        )
        return seconds

    shared = ["--mmproj", str(projectors_beside(path)[0]), "-c", "8192"] if sees else ["--embeddings"]
    with serving([sys.executable, "-m", "ringlet", "serve", str(path), *shared, *flags], None) as (
        client,
        pid,
    ):
        seconds = measure("Ringlet", lambda bodies: send(client, bodies))
        if args.scale:
            before, (longer, _) = psutil.Process(pid).memory_info().rss, send(client, make(10 * count, rng))
            sizes = f"{before >> 20} then {psutil.Process(pid).memory_info().rss >> 20} MiB resident"
            print(f"Ten times as many: {longer / seconds:.1f} times as long, {sizes}", flush=True)
    if args.peer:
        peer = Peer(args.peer, backend, config)
        # It attends across a whole micro-batch of texts, so on a CPU a small one is its fastest.
        batching = ["-np", "1"] if sees else ["-np", "32", "-c", "16384", "-ub", "2048" if on_gpu else "512"]
        command = [peer.program("llama-server"), *peer.options(path), *shared, *batching, "--cache-ram", "0"]
        with serving(command, peer.environment) as (client, _):
            measure("llama.cpp", lambda bodies: send(client, bodies))
    if args.library:
        measure("sentence-transformers", library(args.model, on_gpu))


if __name__ == "__main__":
    main()
