"""What `ringlet serve` makes of a launch line. tests/server runs the server itself."""

import socket

import pytest

from ringlet.cli.llama_flags import resolve


@pytest.mark.parametrize(
    ("line", "ours", "ignored"),
    [
        ("--lora a --lora-scaled b 0.5 --lora-scaled c:2 m", "--lora=a --lora=b:0.5 --lora=c:2 m", ""),
        ("-md s --draft-max 4 --spec-type a,b", "--model-draft=s --spec-draft-n-max=4 --spec-type=a", ""),
        ("-mg 0 -m a.gguf", "--model=a.gguf", "-mg"),
        ("-fa m.gguf -fa on --flash-attn=off", "m.gguf", "-fa -fa --flash-attn"),
        ("--ctx-size 0 -ngl all -n -1 --top_k 5", "--gpu-layers=9999 --top-k 5", ""),
        ("-dev CUDA1 -dev cuda:0 --api-key -mg", "--device=cuda:1 --device=cuda:0 --api-key=-mg", ""),
        (
            "--control-vector-layer-range 1 2 my_model=1.gguf",
            "my_model=1.gguf",
            "--control-vector-layer-range",
        ),
    ],
)
def test_llama_servers_flags_are_resolved(line, ours, ignored):
    assert resolve(line.split()) == (ours.split(), ignored.split())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Name one model"),
        (["a", "-m", "b"], "Name one model"),
        (["a", "-mx"], "no flag -mx"),
        (["a", "-c"], "-c needs a value"),
        (["a", "--ssl-key-file", "k"], "no TLS"),
        (["a", "--api-key", ""], "key is empty"),
        (["a", "--chat-template-kwargs", "[]"], "JSON object"),
        (["a", "--top-p", "7"], "top_p cannot be"),
    ],
)
def test_a_bad_line_is_refused_before_loading(ringlet, words, cause):
    assert cause in ringlet("serve", *words).complaint


def test_a_taken_port_is_named_before_loading(ringlet):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Change --host or --port" in ringlet("serve", "a", "--port", taken.getsockname()[1]).complaint


@pytest.mark.parametrize(("key", "warns"), [([], True), (["--api-key", "k"], False)])
def test_listening_beyond_loopback_without_a_key_warns(ringlet, monkeypatch, key, warns):
    monkeypatch.setattr("ringlet.server.listening.reserve", lambda host, port: socket.socket())  # never bound
    assert ("Warning: anyone" in ringlet("serve", "missing.gguf", "--host", "0.0.0.0", *key).err) == warns
