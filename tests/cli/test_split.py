"""`--split`, with real processes on loopback."""

import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.support.adapters import Lora
from tests.support.model_files import Converted, Synthetic

PATIENCE = 180  # seconds, after which a hang is a failure
GREEDY = "Once upon a time", "--temp", 0, "-n", 12, "-c", 256, "--spec-type", "none"
slow = pytest.mark.targets


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return Synthetic("qwen35-tiny", "Q2_0", rotate=256).write(tmp_path_factory.mktemp("split"))


def printed(*command):
    done = subprocess.run(
        [sys.executable, *map(str, command)], stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


@contextmanager
def served(path, *flags):
    command = [sys.executable, "-m", "ringlet", "serve", path, "--port=0", "-c", 2048, "-b", 128, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        ranks = []
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            ranks = [
                child
                for child in psutil.Process(process.pid).children()
                if "ringlet.llm.split" in child.cmdline()
            ]
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
                yield process, ranks, client
        finally:
            process.kill()
            for rank in ranks:
                if rank.is_running():
                    rank.kill()


def complete(client, prompt, **more):
    return client.post("/v1/completions", json={"prompt": prompt, "temperature": 0, "max_tokens": 8} | more)


@slow
def test_two_ranks_write_the_text_of_one_process(ringlet, path):
    text, notes = printed("-m", "ringlet", "run", path, *GREEDY, "--split", 2)
    assert text == ringlet("run", path, *GREEDY).out and len(text) > 12
    assert "2 + 2 layers on 2 ranks" in notes


@slow
def test_per_layer_embeddings_cross_between_ranks(ringlet, tmp_path):
    path = Converted("gemma4-small").write(tmp_path)
    text, notes = printed("-m", "ringlet", "run", path, *GREEDY, "--split", 2)
    assert text == ringlet("run", path, *GREEDY).out and len(text) > 1
    assert "2 + 4 layers on 2 ranks" in notes


@slow
def test_torchrun_starts_the_ranks(ringlet, path):
    launcher = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
    )
    text, _ = printed(*launcher, "-m", "--", "ringlet", "run", path, *GREEDY, "--split", 2)
    assert text == ringlet("run", path, *GREEDY).out


@slow
def test_three_ranks_serve_many_with_the_prefix_cache_and_leave_nothing_behind(path):
    prompts = [[(seed * i * i) % 250 for i in range(30 + 70 * seed)] for seed in range(1, 6)]

    def replies(client):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return [r.json() for r in pool.map(lambda prompt: complete(client, prompt, logprobs=0), prompts)]

    def first_scores(bodies):
        return [body["choices"][0]["logprobs"]["token_logprobs"][0] for body in bodies]

    with served(path, "--spec-type", "none") as (_, _, client):
        expected = first_scores(replies(client))
    with served(path, "--split", 3) as (process, ranks, client):
        cold, warm = replies(client), replies(client)
        assert first_scores(cold) == pytest.approx(expected, abs=0.05) == first_scores(warm)
        assert all(body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in warm)
        process.terminate()
        assert process.wait(PATIENCE) == 0 and len(ranks) == 2 and not any(r.is_running() for r in ranks)


@slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_a_dead_rank_fails_the_running_reply_and_ends_the_server(path, number):
    with served(path, "--split", 2, "--no-warmup") as (process, (rank,), client):
        body = {"prompt": "Hi", "stream": True, "max_tokens": 2000, "logit_bias": {"257": -100}}
        with client.stream("POST", "/v1/completions", json=body) as reply:
            lines = reply.iter_lines()
            next(lines)
            rank.send_signal(number)
            assert "Rank 1 of the split has stopped" in "".join(lines)
        assert process.wait(PATIENCE) == 1 and not rank.is_running()
        assert "error: Rank 1 of the split" in process.stderr.read()


@slow
def test_a_rank_that_raises_ends_the_server_with_its_reason(path):
    adapter = Lora().write(path)
    with served(path, "--split", 3, "--no-warmup", "--lora", adapter, "--sleep-idle-seconds", 0.1) as serving:
        process, _, client = serving
        next(line for line in process.stderr if "Idle" in line)
        # Only the other ranks open the adapter again. Rank 0 goes by its size and time, which stay.
        facts = adapter.stat()
        with adapter.open("r+b") as file:
            file.write(b"none")
        os.utime(adapter, ns=(facts.st_atime_ns, facts.st_mtime_ns))
        reply = complete(client, "Hi")
        assert reply.status_code == 503 and "Rank 1 of the split has failed" in reply.text
        assert process.wait(PATIENCE) == 1 and adapter.name in process.stderr.read()


@slow
@pytest.mark.parametrize("early", [False, True])
def test_the_others_end_when_rank_0_is_killed(path, early):
    command = [sys.executable, "-m", "ringlet", "serve", path, "--port=0", "--split=2", "--no-warmup"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while early and not psutil.Process(process.pid).children():
            time.sleep(0.05)
        assert early or any("Serving" in line for line in process.stderr)
        process.kill()
        assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]  # they hold the pipe till they end


def test_flags_that_cannot_go_with_it_are_named(ringlet, scripted_file, monkeypatch):
    path = scripted_file
    assert "-ngl" in ringlet("run", path, "Hi", "--split", 2, "-ngl", 1).complaint
    assert "--replicas" in ringlet("serve", path, "--port=0", "--split", 2, "--replicas", 2).complaint
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert "give --split 3" in ringlet("run", path, "Hi", "--split", 2).complaint
    assert ringlet("run", path, *GREEDY).status == 0  # within another program's job
