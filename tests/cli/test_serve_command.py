"""What `ringlet serve` makes of a launch line. tests/server runs the server itself."""

import socket
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from ringlet.cli.llama_flags import resolve


@pytest.mark.parametrize(
    ("line", "ours", "ignored"),
    [
        ("--lora a --lora-scaled b 0.5 --lora-scaled c:2 m", "--lora=a --lora=b:0.5 --lora=c:2 m", ""),
        ("-md s --draft-max 4 --spec-type a,b", "--model-draft=s --spec-draft-n-max=4 --spec-type=a", ""),
        ("-cpent -1 --spec-draft-type-k q8_0 -no-ag m", "m", "-cpent --spec-draft-type-k -no-ag"),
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


@pytest.fixture
def launch(ringlet, monkeypatch):
    """What a launch line would hand to the model and the server."""

    def run(*words):
        seen = SimpleNamespace()

        def in_process(load, config):
            seen.template, seen.config = load.keywords["template"], config
            return nullcontext(SimpleNamespace(name="a"))

        def make_server(backend, access):
            seen.keys = access.keys
            return SimpleNamespace(run=lambda sockets: None)

        monkeypatch.setattr("ringlet.server.engine_client.in_process", in_process)
        monkeypatch.setattr("ringlet.server.launcher.make_server", make_server)
        seen.err = ringlet("serve", "a", "--port", 0, *words).err
        return seen

    return run


def test_keys_add_up_and_a_file_gives_one_on_each_line(launch, tmp_path, monkeypatch):
    (file := tmp_path / "keys").write_bytes(
        b"\xef\xbb\xbfalpha\r\n# the team\r\n#revoked\r\n\r\ntwo words\r\n"
    )
    monkeypatch.setenv("LLAMA_API_KEY", "e f,g")
    seen = launch("--api-key", "a,b", "--api-key", "c", "--api-key-file", file)
    assert (seen.keys, launch().keys) == (["a", "b", "c", "alpha", "two words"], ["e f", "g"])


def test_a_template_file_is_the_same_however_it_was_saved(launch, tmp_path):
    (file := tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert launch("--chat-template-file", file).template == "a\nb"


@pytest.mark.parametrize(
    ("flag", "data", "cause"),
    [
        ("--api-key-file", b"# none yet\n", "key is empty"),
        ("--api-key-file", "key".encode("utf-16"), "not UTF-8"),
        ("--chat-template-file", "text".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_unusable_file_is_refused(ringlet, tmp_path, flag, data, cause):
    (file := tmp_path / "file").write_bytes(data)
    assert cause in ringlet("serve", "a", flag, file).complaint


def test_the_flags_that_shape_replies_reach_the_server(launch):
    seen = launch("--reasoning-format", "none", "--no-prefill-assistant")
    assert (seen.config.reasoning_format, seen.config.prefill_assistant) == ("none", False)
    assert "no effect" not in seen.err


def test_a_taken_port_is_named_before_loading(ringlet):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Change --host or --port" in ringlet("serve", "a", "--port", taken.getsockname()[1]).complaint


@pytest.mark.parametrize(("key", "warns"), [([], True), (["--api-key", "k"], False)])
def test_listening_beyond_loopback_without_a_key_warns(ringlet, monkeypatch, key, warns):
    monkeypatch.setattr("ringlet.server.launcher.bind_socket", lambda *_: socket.socket())  # never bound
    assert ("Warning: anyone" in ringlet("serve", "missing.gguf", "--host", "0.0.0.0", *key).err) == warns
