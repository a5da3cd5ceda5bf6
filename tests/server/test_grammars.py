"""A grammar can fail, crash or dawdle, and costs only its own request."""

import json
import os
import socket
import sys

import httpx
import psutil
import pytest

from ringlet.text import grammar_compiler
from ringlet.text.grammar_worker import Limits
from tests.support.serving import HELLO, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limits need Linux")

# Compiling is quadratic in an object's optional properties.
SLOW_TO_COMPILE = {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(30_000)}}
# Each mask looks ahead through all the forced text.
SLOW_TO_MASK = 'root ::= ("a"{1000000}){1000}'


def chain(length):
    links = {
        f"d{i}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{i + 1}"}}}
        for i in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def complete(served, **body):
    return served.post("/v1/completions", **{"prompt": "\n", "max_tokens": 8, "temperature": 0} | body)


def workers(depth):
    """Return the grammars' processes at depth 2, or the replies' at depth 3."""
    level = [psutil.Process(grammar_compiler._root._process.pid)]
    for _ in range(depth):
        level = [child for parent in level for child in _children(parent)]
    return set(level)


def _children(process):
    try:
        return process.children()
    except psutil.NoSuchProcess:
        return []


@pytest.fixture(autouse=True)
def started(served):
    assert complete(served, grammar='root ::= "ok"').json()["choices"][0]["text"] == "ok"


def test_a_long_chain_of_references_is_refused_and_a_shorter_one_is_not(served):
    refusal = served.post("/v1/chat/completions", messages=HELLO, json_schema=chain(4000), stream=True)
    assert (refusal.status_code, "1,000 references" in refusal.text) == (400, True)
    assert complete(served, json_schema=chain(990)).json()["choices"][0]["text"][0] == "{"


def test_a_crash_in_llguidance_is_a_400(served):
    lark = "start: T0\n" + "".join(f'T{i}: "a" T{i + 1}?\n' for i in range(40_000)) + 'T40000: "a"'
    assert "cannot be compiled in" in complete(served, grammar=lark).text
    assert complete(served, grammar='root ::= "next"').json()["choices"][0]["text"] == "next"


@pytest.mark.parametrize(
    "limits", [Limits(compile_seconds=0.2), Limits(memory=8 << 20)], ids=["time", "memory"]
)
def test_a_compilation_ends_at_its_limit(served, monkeypatch, limits):
    monkeypatch.setattr(grammar_compiler, "LIMITS", limits)
    refusal = complete(served, json_schema=SLOW_TO_COMPILE)
    assert (refusal.status_code, "cannot be compiled in" in refusal.text) == (400, True)


def sent(served, **fields):
    """Return a socket that has sent a request, and reads no answer."""
    address, body = httpx.URL(served.url), json.dumps({"prompt": "a"} | fields)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.host}\r\nContent-Length: {len(body)}\r\n\r\n"
    (client := socket.create_connection((address.host, address.port))).sendall((head + body).encode())
    return client


def is_demoted(process):
    return any(os.getpriority(os.PRIO_PROCESS, thread.id) > process.nice() for thread in process.threads())


def test_a_compilation_is_shared_and_blocks_nobody_and_stops_when_its_clients_leave(served, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "LIMITS", Limits(compile_seconds=1000, memory=1 << 34))
    before = workers(2)
    clients = [sent(served, json_schema=SLOW_TO_COMPILE) for _ in range(7)]  # more than there are threads
    wait_until(lambda: served.service._replies == len(clients) and workers(2) - before)
    (compiling,) = workers(2) - before
    assert complete(served).status_code == complete(served, grammar='root ::= "new"').status_code == 200
    wait_until(lambda: is_demoted(compiling))
    for client in clients:
        client.close()
    wait_until(lambda: not compiling.is_running())


def test_a_slow_mask_blocks_nobody_and_stops_when_its_client_leaves(served, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "LIMITS", Limits(mask_seconds=1000, memory=1 << 32))
    wait_until(lambda: not workers(3))
    with sent(served, grammar=SLOW_TO_MASK + "# left"):
        wait_until(lambda: workers(3))
        (masking,) = workers(3)
        assert complete(served, prompt="a").json()["choices"][0]["text"] == "babababa"
        wait_until(lambda: is_demoted(masking))
    wait_until(lambda: not masking.is_running())
    served.wait_until_idle()


def test_a_grammar_is_compiled_once_and_again_if_its_process_dies(served):
    before = workers(2)
    for _ in range(2):
        assert complete(served, grammar='root ::= "again"').json()["choices"][0]["text"] == "again"
    (compiled,) = workers(2) - before
    compiled.kill()
    wait_until(lambda: not compiled.is_running())
    assert complete(served, grammar='root ::= "again"').json()["choices"][0]["text"] == "again"
    wait_until(lambda: not workers(3))


def test_a_mask_ends_at_its_limit(served, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "LIMITS", Limits(mask_seconds=0.05))
    refusal = complete(served, grammar=SLOW_TO_MASK)
    assert (refusal.status_code, "a token takes over" in refusal.text) == (400, True)


def test_threads_stand_in_where_there_is_no_fork(served, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "FORKS", False)
    before = workers(2)
    assert complete(served, grammar='root ::= "here"').json()["choices"][0]["text"] == "here"
    assert workers(2) <= before


def test_a_repeat_gives_way_to_what_follows_it(served):
    grammar = 'root ::= num "0" "!"\nnum ::= [0-9]+'
    reply = complete(served, grammar=grammar, logit_bias={ord("!"): 100, ord("0"): 50})
    assert reply.json()["choices"][0]["text"] == "00!"
