"""A real server on a free loopback port, in a thread of this process."""

import json
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property

import httpx

from ringlet.config import EngineConfig
from ringlet.llm.loaded_model import LoadedModel
from ringlet.server.access import AccessPolicy
from ringlet.server.engine_client import InprocClient
from ringlet.server.launcher import bind_socket, make_server, url_of
from ringlet.server.service import ModelService, ServerConfig

HELLO = [{"role": "user", "content": "Hello"}]


# The official clients check every answer against their own types.
_STRICT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
# These servers speak plain HTTP, and loading the certificates would take most of a client's start.
_LOOPBACK = {"trust_env": False, "verify": False}


class Served(ExitStack):
    """A server's clients, closed on exit. The official ones are slow to import, so they are made on use."""

    def __init__(self, service, url):
        super().__init__()
        self.service, self.url = service, url
        self.http = self.enter_context(httpx.Client(base_url=url, timeout=120, **_LOOPBACK))

    @cached_property
    def openai(self):
        from openai import DefaultHttpxClient, OpenAI

        http = DefaultHttpxClient(**_LOOPBACK)
        return self.enter_context(OpenAI(base_url=f"{self.url}/v1", http_client=http, **_STRICT))

    @cached_property
    def anthropic(self):
        from anthropic import Anthropic, DefaultHttpxClient

        http = DefaultHttpxClient(**_LOOPBACK)
        return self.enter_context(Anthropic(base_url=self.url, http_client=http, **_STRICT))

    @cached_property
    def ollama(self):
        from ollama import Client

        return self.enter_context(Client(self.url, headers=dict(self.http.headers), **_LOOPBACK))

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
def serving(
    path,
    *,
    access=None,
    context=None,
    sequences=4,
    template=None,
    routes=None,
    engine=None,
    lora=None,
    **config,
):
    options = EngineConfig(context=context, max_num_seqs=sequences, **{"device": "cpu"} | (engine or {}))
    model = LoadedModel(path, options, template=template, lora=lora)
    service = ModelService(model, ServerConfig(**{"alias": "test", "warm_up": False} | config))
    with closing(service.worker), closing(bind_socket("127.0.0.1", 0)) as socket:
        socket.listen()
        server = make_server(InprocClient(service), access or AccessPolicy(), **routes or {})
        thread = threading.Thread(target=server.run, args=([socket],))
        thread.start()
        try:
            with Served(service, url_of(socket)) as served:
                served.server = server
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
