"""A real server on a free loopback port, in a thread of this process."""

import json
import threading
import time
from contextlib import closing, contextmanager

import anthropic
import httpx
import openai

from ringlet.llm.pipeline import Pipeline
from ringlet.server.engine_client import InprocClient
from ringlet.server.guards import AccessPolicy
from ringlet.server.launcher import bind_socket, make_server, url_of
from ringlet.server.service import ModelService, ServerConfig

HELLO = [{"role": "user", "content": "Hello"}]


class Served:
    """The official clients check every answer against their own types."""

    def __init__(self, service, url):
        self.service, self.url = service, url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        strict = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **strict
        )
        self.anthropic = anthropic.Anthropic(
            base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **strict
        )

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def prompt_for(self, messages, **body):
        return self.post("/apply-template", messages=messages, **body).json()["prompt"]

    def wait_until_idle(self):
        def idle():
            now = self.service.occupancy()
            return not (now.requests_running or now.requests_waiting or now.pages_in_use)

        wait_until(idle)


@contextmanager
def serving(path, *, access=None, context=None, sequences=4, template=None, **config):
    pipeline = Pipeline(path, device="cpu", context=context, sequences=sequences, template=template)
    service = ModelService(pipeline, ServerConfig(**{"alias": "test", "warm_up": False} | config))
    with closing(service.worker), closing(bind_socket("127.0.0.1", 0)) as socket:
        socket.listen()
        server, served = (
            make_server(InprocClient(service), access or AccessPolicy()),
            Served(service, url_of(socket)),
        )
        thread = threading.Thread(target=server.run, args=([socket],))
        thread.start()
        try:
            with served.http, served.openai, served.anthropic:
                yield served
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    """The limit only turns a hang into a failure."""
    limit = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.005)


def events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
