"""Clients that leave, steps that fail, idleness, and the end of the process."""

import http.client
import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import pytest

from ringlet.engine.worker.model_runner import ModelRunner
from tests.support.scripted import SENTENCE, write_scripted
from tests.support.serving import HELLO, events, serving, wait_until


@pytest.fixture
def steps(served, monkeypatch):
    """Each forward pass waits for a `release`. `taken` counts those that have begun."""
    gate, forward = threading.Semaphore(0), ModelRunner.forward
    gate.taken = 0

    def gated(*arguments):
        gate.taken += 1
        assert gate.acquire(timeout=120)
        return forward(*arguments)

    monkeypatch.setattr(ModelRunner, "forward", gated)
    yield gate
    gate.release(10_000)
    served.wait_until_idle()


def begin(served, **body):
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"), timeout=120)
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a", "c" * 1500], ids=["decode", "prefill"])
def test_a_client_that_leaves_frees_its_place_within_a_step(served, steps, prompt, stream):
    connection = begin(served, prompt=f"{stream}{prompt}", stream=stream)
    steps.release()
    wait_until(lambda: steps.taken == 2)
    connection.close()
    wait_until(lambda: served.service._replies == 0)
    steps.release()
    served.wait_until_idle()
    assert steps.taken == 2


def test_a_client_that_leaves_the_queue_is_never_run(served, steps):
    running = begin(served, prompt="a", n=4, max_tokens=2)
    wait_until(lambda: steps.taken == 1)
    waiting = begin(served, prompt="a")
    wait_until(lambda: served.service._replies == 5)
    waiting.close()
    wait_until(lambda: served.service._replies == 4)
    steps.release(2)
    assert running.getresponse().status == 200
    served.wait_until_idle()
    assert steps.taken == 2


def test_a_silent_stream_gets_comments(served, steps):
    response = begin(served, prompt="\n", stream=True).getresponse()
    assert [response.readline() for _ in range(3)] == [b": ping\n", b"\n", b": ping\n"]
    response.close()


@pytest.mark.parametrize(
    ("path", "kind"), [("/v1/responses", "response.in_progress"), ("/v1/messages", "ping")]
)
def test_a_silent_stream_gets_events_where_its_api_has_them(served, steps, path, kind):
    with served.http.stream("POST", path, json={"input": "Hi", "messages": HELLO, "stream": True}) as reply:
        lines = list(islice(filter(None, reply.iter_lines()), 10))
    assert [event["type"] for event in events("\n".join(lines))][2:] == [kind] * 3


def test_a_file_that_was_replaced_during_sleep_is_not_mixed_with_the_old_one(tmp_path):
    with serving(write_scripted(tmp_path / "a.gguf"), idle_seconds=0.02) as served:
        wait_until(lambda: served.http.get("/props").json()["is_sleeping"])
        write_scripted(tmp_path / "b.gguf", {"tokenizer.ggml.eos_token_id": 46}).replace(tmp_path / "a.gguf")
        for _ in range(2):
            reply = served.post("/v1/completions", prompt="\n")
            assert reply.status_code == 503 and "a.gguf has changed" in reply.text


def test_running_out_of_memory_fails_one_request_and_not_the_server(served, steps, monkeypatch):
    sample = ModelRunner.sample

    def fails_for_two(runner, head, samples, chosen):
        if len(samples) == 2:
            raise MemoryError
        return sample(runner, head, samples, chosen)

    monkeypatch.setattr(ModelRunner, "sample", fails_for_two)
    with ThreadPoolExecutor(2) as threads:
        older = threads.submit(served.post, "/v1/completions", prompt="\n")
        wait_until(lambda: steps.taken == 1)
        younger = threads.submit(served.post, "/v1/completions", prompt="a")
        wait_until(lambda: not served.service.worker._inbox.empty())
        steps.release(100)
    assert older.result().json()["choices"][0]["text"] == SENTENCE
    assert (younger.result().status_code, "out of memory" in younger.result().text) == (503, True)


def test_an_idle_model_sleeps_and_wakes(scripted_file):
    with serving(scripted_file, idle_seconds=0.02) as served:
        for _ in range(2):
            wait_until(lambda: served.http.get("/props").json()["is_sleeping"])
            wait_until(lambda: "ringlet_pages 0.0" in served.http.get("/metrics").text)
            assert served.post("/v1/completions", prompt="\n").json()["choices"][0]["text"] == SENTENCE


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_a_pasted_launch_line_serves_and_sigterm_lets_a_reply_finish(scripted_file):
    line = "-c 0 -ngl 99 -fa on -mg 0 --no-mmap --jinja -np 2 -ub 128 -dev none --port 0 -a pasted -n 300"
    command = [sys.executable, "-m", "ringlet", "serve", "-m", scripted_file, *line.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline().endswith("no effect here: -fa -mg --no-mmap\n")
            url = next(found[1] for line in process.stderr if (found := re.search("pasted at (.*)", line)))
            body = {"prompt": "a", "stream": True}
            with httpx.stream(
                "POST", f"{url}/v1/completions", json=body, timeout=120, trust_env=False
            ) as reply:
                process.send_signal(signal.SIGTERM)
                text = "".join(event["choices"][0]["text"] for event in events(reply.read().decode()))
            assert (text, process.wait(120)) == ("ba" * 150, 0)
        finally:
            process.kill()
