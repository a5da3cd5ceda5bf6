"""Clients that stop in the middle of a request, or of its answer."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from ringlet.server import connection, threads, uploads
from ringlet.server.dialects.completions import Completions
from tests.support.scripted import SENTENCE
from tests.support.serving import serving, wait_until

ENDLESS = json.dumps({"prompt": "a", "stream": True, "logprobs": 20, "n": 4}).encode()


@pytest.fixture
def send():
    """Open a connection to a server, and send it these bytes."""

    def opened(served, data):
        client = stack.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.settimeout(60)
        client.connect(("127.0.0.1", int(served.url.rpartition(":")[2])))
        client.sendall(data)
        return client

    with ExitStack() as stack:
        yield opened


def request(body, missing=0):
    head = (
        f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body) + missing}\r\n\r\n"
    )
    return head.encode() + body


def connections(served):
    return served.server.server_state.connections


def is_closed(client):
    try:
        return client.recv(100) == b""
    except ConnectionResetError:
        return True


def stop_reading(served, send):
    """Start a stream that nobody reads, with buffers that fill at once."""
    before = set(connections(served))
    client = send(served, b"")
    wait_until(lambda: connections(served) - before)
    (ours,) = connections(served) - before
    ours.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
    ours.transport.set_write_buffer_limits(1024)
    client.sendall(request(ENDLESS))
    return ours


@pytest.mark.parametrize("limit", ["STALL_SECONDS", "BODY_SECONDS"])
def test_half_a_body_times_out(served, send, monkeypatch, limit):
    monkeypatch.setattr(uploads, limit, 0.05)
    assert send(served, request(b"{", missing=1)).recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nhost: loc"])
def test_a_connection_without_a_whole_request_is_closed(served, send, monkeypatch, sent):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.05)
    assert is_closed(send(served, sent))


@pytest.mark.parametrize("sent", [b"", request(b"{", missing=1)])
def test_the_longest_wait_for_a_request_makes_room_for_a_new_one(scripted_file, send, monkeypatch, sent):
    monkeypatch.setattr(connection, "MAX_CONNECTIONS", 2)
    with serving(scripted_file) as served:
        older, newer = send(served, sent), send(served, b"")
        wait_until(lambda: len(connections(served)) == 2)
        assert served.http.get("/health").status_code == 200
        newer.sendall(request(b"{}"))
        assert is_closed(older) and newer.recv(100).startswith(b"HTTP/1.1 400")


def test_the_largest_unfinished_body_gives_way_to_the_others(served, send, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 1000)
    monkeypatch.setattr(uploads, "SMALL_BODY_BYTES", 100)
    for _ in range(3):  # The bytes of each round are given back.
        largest, smaller = (send(served, request(b" " * size, missing=2)) for size in (700, 400))
        assert largest.recv(100).startswith(b"HTTP/1.1 429")
        assert served.post("/v1/completions", prompt="\n").json()["choices"][0]["text"] == SENTENCE
        smaller.sendall(b"{}")
        assert smaller.recv(100).startswith(b"HTTP/1.1 400")


def test_small_requests_do_not_wait_behind_large_ones(served, send, monkeypatch):
    gate, parsed, to_request = threading.Event(), [], Completions.to_request

    def slow_if_large(dialect):
        if dialect.body.prompt == "large":
            parsed.append(dialect)
            gate.wait(120)
        return to_request(dialect)

    monkeypatch.setattr(Completions, "to_request", slow_if_large)
    monkeypatch.setattr(threads, "LARGE_BODY_BYTES", 100)
    try:
        clients = [send(served, request(b'{"prompt": "large"}'.ljust(200))) for _ in range(40)]
        wait_until(lambda: parsed)
        assert served.post("/v1/completions", prompt="\n").json()["choices"][0]["text"] == SENTENCE
        for client in clients:
            client.close()
        wait_until(lambda: not served.server.server_state.tasks)
    finally:
        gate.set()
    assert served.http.post("/tokenize", content='{"content": ""}'.ljust(200)).status_code == 200
    assert len(parsed) == 1  # The others left before their turn.


def test_large_bodies_get_a_share_of_the_time_after_a_first_burst(monkeypatch):
    clock = SimpleNamespace(wall=100.0, cpu=0.0)

    def spend(wall, cpu=0.0):
        clock.wall, clock.cpu = clock.wall + wall, clock.cpu + cpu
        return clock.wall - wall

    fake = SimpleNamespace(monotonic=lambda: clock.wall, thread_time=lambda: clock.cpu, sleep=spend)
    monkeypatch.setattr(threads, "time", fake)
    monkeypatch.setattr(threads, "PARSER_SHARE", 0.1)
    thread = threads.PacedThread()
    starts = [asyncio.run(thread.run(lambda: spend(0.05, 0.05))) - 100 for _ in range(6)]
    assert starts == pytest.approx([0, 0.05, 0.1, 0.5, 1, 1.5])


def test_a_stream_that_is_not_read_is_dropped(served, send, monkeypatch):
    monkeypatch.setattr(connection, "SEND_SECONDS", 0.05)
    ours = stop_reading(served, send)
    wait_until(lambda: ours not in connections(served))
    served.wait_until_idle()


def test_stuck_clients_do_not_hold_up_a_shutdown(scripted_file, send, monkeypatch, caplog):
    monkeypatch.setattr(connection, "SHUTDOWN_SECONDS", 0.05)
    with serving(scripted_file) as served:
        uploading = send(served, request(b"{", missing=1))
        wait_until(lambda: served.server.server_state.tasks)
        ours = stop_reading(served, send)
        wait_until(lambda: ours.flow.write_paused)
    assert is_closed(uploading) and not connections(served)
