"""The released routes answer, and /metrics keeps its names."""

import re
import subprocess
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.promises.surface import released
from tests.support.scripted import SENTENCE

MESSAGES = {"model": "test", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20}
# By the end of its path, each route has a body to send and a text that the answer must hold.
POSTS = {
    "/tokenize": ({"content": "Hi"}, "[72,105]"),
    "/detokenize": ({"tokens": [72, 105]}, '"Hi"'),
    "/apply-template": (MESSAGES, "<|im_start|>user"),
    "/count_tokens": (MESSAGES, '"input_tokens":21'),
    "/chat/completions": (MESSAGES, SENTENCE[:-2]),
    "/v1/completions": ({"prompt": "\n"}, SENTENCE[:-2]),
    "/responses": ({"input": "Hi"}, SENTENCE[:-2]),
    "/messages": (MESSAGES, SENTENCE[:-2]),
}


@pytest.fixture(scope="module")
def client(scripted_file):
    flags = "--port", "0", "--device", "cpu", "--alias", "test", "--no-warmup"
    command = [sys.executable, "-m", "ringlet", "serve", scripted_file, *flags]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            urls = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            with httpx.Client(base_url=next(filter(None, urls))[0], timeout=300, trust_env=False) as client:
                yield client
        finally:
            server.kill()


def test_routes_answer(client):
    for route in released("routes")["GET"]:
        assert client.get(route.replace("{name:path}", "test")).status_code == 200, route
    for route in released("routes")["POST"]:
        ((body, text),) = (pair for ending, pair in POSTS.items() if route.endswith(ending))
        answer = client.post(route, json=body)
        assert answer.status_code == 200 and text in answer.text, (route, answer.text)
    assert client.get("/nonsense").status_code == 404


def test_metrics_keep_their_names_and_types(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    assert released("metrics").items() <= {family.name: family.type for family in families}.items()
