"""Replicas on Ray Serve, as real processes."""

import asyncio
import ipaddress
import secrets
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from unittest.mock import AsyncMock, Mock

import psutil
import pytest

from ringlet.errors import DeviceError
from ringlet.server.access import AccessPolicy
from ringlet.server.dialects.completions import Completions
from ringlet.server.uploads import MAX_BODY_BYTES
from tests.support.replicas import KEY, Stream, eventually, is_running, replicating, serve_command, started
from tests.support.scripted import SENTENCE, write_scripted
from tests.support.serving import HELLO, events, serving

pytestmark = [pytest.mark.targets, pytest.mark.skipif(sys.platform != "linux", reason="Tried only on Linux")]

importing_ray = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own

CONTEXT = 500_000  # no test lasts until a reply has filled it
SITE = "http://site.test"


@pytest.fixture(scope="module")
def endless_file(tmp_path_factory):
    return write_scripted(
        tmp_path_factory.mktemp("replicas") / "test.gguf", {"llama.context_length": CONTEXT}
    )


@pytest.fixture(scope="module")
def two(endless_file):
    with replicating(endless_file, "--replicas", "2", "--cors-origins", SITE) as served:
        yield served


def steady(value):
    """Without the fields that differ between any two replies."""
    if isinstance(value, list):
        return [steady(item) for item in value]
    if not isinstance(value, dict):
        return value
    varying = "id", "created", "created_at", "timings"
    return {key: steady(item) for key, item in value.items() if key not in varying}


def a_conversation_on_each(two):
    """Opens conversations until both replicas have one. Gives a conversation's text by its replica."""
    homes = {}
    for text in map(secrets.token_hex, [8] * 40):  # idle replicas are drawn by lot
        home, answer = two.routed("/v1/responses", input=text)
        assert answer["output"][0]["content"][0]["text"] == SENTENCE
        homes[home] = text
        if len(homes) == 2:
            break
    assert len(homes) == 2
    return homes


def test_routes_guards_and_errors_are_those_of_one_process(two, endless_file):
    short = {"max_tokens": 3, "cache_prompt": False, "temperature": 0}
    calls = [
        *(("GET", path, {}) for path in ["/health", "/v1/models", "/v1/models/a/b", "/nothing"]),
        ("POST", "/v1/chat/completions", {"json": {"messages": HELLO, "n": 2, **short}}),
        ("POST", "/v1/completions", {"json": {"prompt": [[10], [97]], "echo": True, **short}}),
        ("POST", "/v1/responses", {"json": {"input": "Hello", "store": False, **short}}),
        ("POST", "/v1/messages", {"json": {"messages": HELLO, **short}}),
        ("POST", "/v1/messages/count_tokens", {"json": {"messages": HELLO}}),
        ("POST", "/v1/messages/count_tokens", {"json": {}}),
        ("POST", "/tokenize", {"json": {"content": "The quick"}, "headers": {"origin": SITE}}),
        ("POST", "/tokenize", {"json": {"content": ""}, "headers": {"origin": "http://other.test"}}),
        ("POST", "/v1/messages", {"json": {"messages": HELLO}, "headers": {"x-api-key": "wrong"}}),
        ("GET", "/metrics", {"headers": {"x-api-key": "wrong"}}),
        ("POST", "/v1/messages", {"content": "{"}),
        ("POST", "/v1/chat/completions", {"json": {"messages": []}}),
        ("POST", "/v1/chat/completions", {"json": {"messages": HELLO, "top_p": 2, "stream": True}}),
        ("POST", "/v1/completions", {"json": {"prompt": [97] * CONTEXT, "stream": True}}),
        ("POST", "/v1/completions", {"content": b" " * (MAX_BODY_BYTES + 1)}),
    ]

    def answers(served):
        served.http.headers["x-api-key"] = KEY
        replies = [served.http.request(method, path, **more) for method, path, more in calls]
        return [
            (r.status_code, r.headers.get("access-control-allow-origin"), steady(r.json())) for r in replies
        ]

    with serving(endless_file, access=AccessPolicy([KEY], [SITE])) as one:
        expected = answers(one)
    assert {status for status, _, _ in expected} == {200, 400, 401, 403, 404, 413}
    assert answers(two) == expected
    with two.anthropic.messages.stream(model="test", messages=HELLO, max_tokens=99) as stream:
        assert stream.get_final_text() == SENTENCE


def test_no_response_is_stored_since_the_next_request_may_reach_another_replica(two):
    first = two.post("/v1/responses", input="Hello", max_tokens=1).json()
    second = two.post("/v1/responses", input="Hello", previous_response_id=first["id"])
    assert first["store"] is False and "does not work with --replicas" in second.text


def test_conversations_spread_and_each_returns_to_its_prefix(two):
    def turn(messages):
        replica, answer = two.routed("/v1/chat/completions", messages=messages)
        usage = answer["usage"]
        messages += [{"role": "assistant", "content": SENTENCE}, {"role": "user", "content": "More"}]
        return replica, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    system, chats = {"role": "system", "content": "Shared. " * 40}, []
    while len({replica for _, replica, _ in chats}) < 2 or len(chats) < 4:
        assert len(chats) < 40  # idle replicas are drawn by lot
        messages = [system, {"role": "user", "content": f"{len(chats)} " * 40}]
        chats.append((messages, *turn(messages)[:2]))
    for messages, home, first_length in chats[-4:] * 2:
        replica, _, cached = turn(messages)
        assert (replica, cached >= first_length) == (home, True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(two, stream):
    running = two.begin("/v1/completions", prompt="a", stream=stream)
    two.wait_for("requests_running", [0, 1])
    for _ in range(20):  # these leave while they are being parsed or routed
        two.begin("/v1/completions", prompt="a", stream=stream).close()
    running.close()
    assert two.post("/v1/completions", prompt="a", max_tokens=2).json()["choices"][0]["text"] == "ba"
    for name in "requests_running", "requests_waiting", "pages_in_use":
        two.wait_for(name, [0, 0])


def test_clients_that_leave_before_a_replica_accepts_do_not_count_as_its_load(two):
    homes = a_conversation_on_each(two)
    stalled = two.replica_processes()[0]
    with ExitStack() as stack:
        stalled.suspend()
        stack.callback(stalled.resume)
        with ExitStack() as clients:
            for text in homes.values():
                clients.enter_context(closing(two.begin("/v1/responses", input=text)))
            time.sleep(1)  # nothing shows from outside that they were sent on
        time.sleep(1)  # nor that they were cancelled
    two.wait_for("requests_running", [0, 0])
    assert a_conversation_on_each(two).keys() == homes.keys()


def test_killing_a_replica_fails_only_its_requests_and_it_comes_back(two):
    def load_with(text):
        """Three endless replies. They are of one conversation, so they share a replica."""
        chat = {"messages": [{"role": "user", "content": text}], "logit_bias": {"97": 100}}
        numbered = Stream(two, "/v1/responses", input=text, logit_bias={"97": 100})
        stack.callback(numbered.leave)
        plain = Stream(two, "/v1/messages", **chat)
        stack.callback(plain.leave)
        return numbered, plain, stack.enter_context(closing(two.begin("/v1/chat/completions", **chat)))

    homes = a_conversation_on_each(two)
    with ExitStack() as stack:
        loads = {replica: load_with(text) for replica, text in homes.items()}
        two.wait_for("requests_running", [3, 3])
        two.replica_processes()[0].kill()
        (lost,) = eventually(lambda: [name for name, load in loads.items() if not load[0].is_alive()])
        (kept,) = loads.keys() - {lost}

        numbered, plain, whole = loads[lost]
        plain.join()
        assert [event["sequence_number"] for event in numbered.events] == list(range(len(numbered.events)))
        assert numbered.events[-1]["type"] == "response.failed"
        assert numbered.events[-1]["response"]["id"] == numbered.events[0]["response"]["id"]
        assert plain.events[-1]["error"]["type"] == "api_error"
        assert ((refusal := whole.getresponse()).status, b"was lost" in refusal.read()) == (
            503,
            True,
        )

        assert two.post("/v1/responses", input=homes[lost]).json()["status"] == "completed"
        survivor, so_far = loads[kept][0], len(loads[kept][0].events)
        eventually(lambda: len(survivor.events) > so_far)
        assert two.metric("requests_running")[kept] == 3
    two.wait_for("requests_running", [0, 0])
    assert a_conversation_on_each(two).keys() & homes.keys() == {kept}


def test_ray_listens_on_loopback_only_and_has_no_dashboard(two):
    processes = [psutil.Process(two.process.pid), *two.descendants()]
    hosts = {
        ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
        for process in processes
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert len(two.replica_processes()) == 2
    assert hosts and all(host.is_loopback for host in hosts)
    assert not [process for process in processes if "dashboard.py" in " ".join(process.cmdline())]


def test_sigterm_lets_a_reply_finish_and_leaves_no_process(endless_file):
    with replicating(endless_file, "--replicas", "1") as served:
        body = {"prompt": "a", "max_tokens": 300, "stream": True}
        with served.http.stream("POST", "/v1/completions", json=body) as reply:
            processes = served.descendants()
            served.process.send_signal(signal.SIGTERM)
            text = "".join(event["choices"][0]["text"] for event in events(reply.read().decode()))
        assert (text, served.process.wait(120)) == ("ba" * 150, 0)
        assert processes and not list(filter(is_running, processes))


CLUSTER = """
import signal
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.server.replicas import prepare_environment
prepare_environment(private=True)
import ray
from ringlet.server.replicas.runtime import private_cluster
with clean_exit_on_signals(), private_cluster(cpus=2):
    print("Cluster at", ray.get_runtime_context().gcs_address, flush=True)
    while True:
        signal.pause()
"""


def test_a_cluster_that_is_joined_outlives_its_replicas(endless_file, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # those who join keep to loopback too
    with started([sys.executable, "-c", CLUSTER], "Cluster at (.*)") as (cluster, address):

        def actors():
            names = [each.name() for each in psutil.Process(cluster.pid).children(recursive=True)]
            return [name for name in names if name.startswith(("ray::ServeRepl", "ray::PrefixTree"))]

        flags = "--replicas", "1", "--ray-address", address
        absent = tmp_path / "absent.gguf"
        failed = subprocess.run(serve_command(absent, *flags), capture_output=True, text=True, timeout=600)
        assert failed.returncode == 1
        assert f"\nerror: {absent} does not exist." in f"\n{failed.stderr}"
        with replicating(endless_file, *flags) as served:
            assert served.post("/v1/completions", prompt="\n").json()["choices"][0]["text"] == SENTENCE
            assert len(actors()) == 2
        assert served.process.returncode == 0
        eventually(lambda: not actors())
        assert cluster.poll() is None


@importing_ray
def test_a_call_is_cancelled_only_once_it_has_started():
    from ringlet.server.replicas.ingress import RelayResponse

    async def leave_before_the_start():
        asked, started, cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

        class Call:
            cancel = cancelled.set

            def __aiter__(self):
                return self

            async def __anext__(self):
                asked.set()
                await started.wait()
                return []

        relay = RelayResponse(Mock(remote=lambda _: Call()), lambda: Completions({"prompt": "a"}, ""), 0)
        answering = asyncio.create_task(relay({"path": "/v1/completions"}, AsyncMock(), AsyncMock()))
        await asyncio.wait_for(asked.wait(), 60)
        answering.cancel()  # The app does this when the client leaves.
        await asyncio.sleep(0.1)
        assert asked.is_set() and not cancelled.is_set()
        started.set()
        await asyncio.wait_for(cancelled.wait(), 60)

    asyncio.run(leave_before_the_start())


@importing_ray
def test_a_replica_takes_a_gpu_when_the_device_is_one():
    from ringlet.server.replicas.deployment import gpus_for_each

    cases = [("auto", None, 2), ("cuda", 9, 2), ("auto", None, 0), ("cpu", None, 2), ("cuda", 0, 2)]
    assert [gpus_for_each(2, *case) for case in cases] == [1, 1, 0, 0, 0]
    for device, available in ("auto", 1), ("cuda", 0):
        with pytest.raises(DeviceError, match=f"Ray has {available}"):
            gpus_for_each(2, device, None, available)
