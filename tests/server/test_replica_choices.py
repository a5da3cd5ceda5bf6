"""What `--replicas` decides before Ray has a say."""

import os
import sys
from itertools import takewhile
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from ringlet.cli.app import build_app
from ringlet.errors import InputError
from ringlet.server.dialects import Chat, Completions, Messages
from ringlet.server.replicas.fingerprint import fingerprint


def matched(earlier, later):
    """The length of the fingerprints' common prefix."""
    earlier, later = fingerprint(earlier.to_request()), fingerprint(later.to_request())
    return len(list(takewhile(bool, map(str.__eq__, earlier, later))))


def chat(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return Chat({"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}, "")


def test_a_conversation_matches_its_past_and_not_others_with_its_system_prompt():
    system = "Long. " * 5000
    assert matched(chat(system, "One"), chat(system, "One", *["Longer. " * 9000] * 100)) == 1
    assert matched(chat(system, "One"), chat(system, "Two")) == 0


def test_the_replica_with_more_of_a_conversation_matches_better():
    latest = chat(*"abcdef")
    assert matched(chat(*"abcd"), latest) > matched(chat(*"ab"), latest)


def test_neither_a_billing_line_nor_another_dialect_moves_a_conversation():
    def billed(number):
        system = f"x-anthropic-billing-header: {number}\nBe brief."
        return Messages({"system": system, "messages": [{"role": "user", "content": "Hello"}]}, "")

    assert matched(billed(1), billed(2)) == matched(billed(1), chat("Be brief.", "Hello")) == 1


@pytest.mark.parametrize(("one", "other"), [("a", "b"), ([1], [2])])
def test_a_raw_prompt_matches_its_beginning(one, other):
    first = Completions({"prompt": one * 300}, "")
    assert matched(first, Completions({"prompt": one * 300 + other * 9000}, "")) == 1
    assert matched(first, Completions({"prompt": other + one * 300}, "")) == 0


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--replicas=2", 'pip install ".[ray]"'),
        ("--ray-address=auto", "with --replicas"),
        ("--replicas=2 --ray-address=local", "auto or HOST:PORT"),
    ],
)
def test_what_is_missing_is_named(scripted_file, monkeypatch, flags, remedy):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "ringlet.server.replicas.deployment", raising=False)
    with patch.dict(os.environ):
        error = (
            CliRunner()
            .invoke(build_app(), ["serve", str(scripted_file), "--port=0", *flags.split()])
            .exception
        )
    assert isinstance(error, InputError) and remedy in str(error)


def test_a_private_cluster_starts_without_the_api_server_that_queries_cloud_metadata(monkeypatch):
    """Ray itself is never started: `init` is replaced by a function that only asks for the API server."""
    ray = pytest.importorskip("ray")
    from ringlet.server.replicas.runtime import Node, private_cluster

    calls = []

    def start_api_server(node, **options):
        calls.append("api server")

    def init(*arguments, **options):
        calls.append("init")
        Node.start_api_server(None, include_dashboard=False, raise_on_failure=False)

    monkeypatch.setattr(Node, "start_api_server", start_api_server)
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda **options: None)
    with private_cluster(cpus=1):
        assert (calls, Node.start_api_server) == (["init"], start_api_server)
