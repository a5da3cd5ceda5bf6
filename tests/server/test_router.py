"""Several models behind one port, with a real process for each. test_pool.py has the order of loads."""

import json

import psutil
import pytest
from ollama import ResponseError

from ringlet.cli.models import ps
from tests.support import mock_hub
from tests.support.routing import add_to_ollama, routing, write_speaker
from tests.support.serving import HELLO, events, wait_until

PRESET = "version = 1\n[*]\nc = 512\ntop-k = 3\n\n[one] ; mine\n  ctx-size = 256\nalias = first\ntemp = 0.1\n"


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    home = tmp_path_factory.mktemp("router")
    write_speaker(home / "models/one.gguf", "One")
    (home / "models/broken.gguf").write_text("This is no model.")
    model = write_speaker(home / "two.gguf", "Two").read_bytes()
    params = json.dumps({"stop": [" brown"], "num_gpu": 1}).encode()
    add_to_ollama(
        home / "ollama", "ollama.test/library/two/latest", model=model, params=params, system=b"Obey."
    )
    (home / "models.ini").write_text(PRESET)
    flags = "--models-dir", home / "models", "--models-preset", home / "models.ini", "--models-max=2"
    with routing(home, *flags, "--temp=0.5", "--api-key=secret", LLAMA_ARG_TOP_K="9") as routed:
        routed.http.headers["x-api-key"], routed.home = "secret", home
        yield routed


def text_from(routed, model):
    reply = routed.post("/v1/chat/completions", model=model, messages=HELLO)
    return reply.json()["choices"][0]["message"]["content"]


def test_the_requests_model_answers_with_its_own_flags(routed):
    assert routed.statuses().keys() == {"broken", "one", "two:latest"}
    assert text_from(routed, "FIRST").startswith("One quick brown")
    assert text_from(routed, "two") == "Two quick"
    assert "system\nObey." in routed.prompt_for(HELLO, model="two")
    settings = routed.http.get("/props?model=one").json()["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["top_k"], settings["params"]["temperature"]) == (
        256,
        3,
        0.5,
    )
    assert routed.loaded() == {"one", "two:latest"}
    assert "no adapter 0" in routed.http.post("/lora-adapters?model=one", json=[{"id": 0, "scale": 1}]).text


def test_only_a_listed_model_can_be_named(routed):
    for name in None, 7, "three", "../two", str(routed.home / "two.gguf"):
        assert routed.post("/v1/completions", model=name, prompt="a").status_code == 400
    assert routed.post("/models/load", model="three").status_code == 404
    assert "not loaded" in routed.http.get("/props?model=broken&autoload=false").text


def test_the_guards_hold_through_the_router(routed):
    def status(path="/v1/models", **headers):
        return routed.http.get(path, headers=headers).status_code

    assert (status(**{"x-api-key": ""}), status("/health", **{"x-api-key": ""})) == (401, 200)
    origins = "http://localhost:3000", "vscode-webview://a", "https://example.com", "null"
    assert [status(origin=origin) for origin in origins] == [200, 200, 403, 403]
    assert "nests deeper" in routed.http.post("/v1/messages", content='{"a":' * 99 + "1" + "}" * 99).text
    too_long = routed.post("/v1/completions", model="one", prompt="a" * 300).json()
    assert too_long["error"]["code"] == "context_length_exceeded"
    sockets = routed.process_of("one").net_connections()
    (port,) = (each.laddr.port for each in sockets if each.status == "LISTEN")
    assert routed.http.get(f"http://127.0.0.1:{port}/v1/models").status_code == 401


def test_ollamas_client_lists_and_chats(routed, capsys):
    client = routed.ollama
    assert {model.model: model.details.family for model in client.list().models} == {
        "one": "llama", "two:latest": "llama", "broken": ""
    }  # fmt: skip
    assert "".join(line.message.content for line in client.chat("two", HELLO, stream=True)) == "Two quick"
    assert client.generate("one:latest", keep_alive="2h").done_reason == "load"
    assert client.show("one").modelinfo["llama.context_length"] == 256
    ps(routed.url, "secret")
    rows = {line.split()[0]: line.split()[4:] for line in capsys.readouterr().out.splitlines()}
    assert rows["two:latest"] == ["512", "evicted"] and rows["one"][1] != "evicted"
    for ask, status in (lambda: client.chat("three", HELLO), 404), (lambda: client.delete("two"), 400):
        with pytest.raises(ResponseError) as caught:
            ask()
        assert caught.value.status_code == status


def test_a_picture_alone_is_answered_and_is_no_request_to_unload(routed):
    reply = routed.ollama.generate("one", images=[b"picture"], keep_alive=0)
    assert reply.response.startswith("One")


def test_a_disconnect_aborts_the_reply(routed):
    body = {"model": "two", "prompt": "a", "stream": True, "n": 128}
    with routed.http.stream("POST", "/v1/completions", json=body) as reply:
        next(reply.iter_lines())
    wait_until(lambda: "cancelled" in (routed.home / "router.log").read_text())
    assert "ringlet_requests_routed 0" in routed.http.get("/metrics").text


def test_a_killed_model_ends_its_stream_with_an_error_and_harms_no_other(routed):
    text_from(routed, "one")
    body = {"model": "two", "prompt": "a", "stream": True, "n": 128}
    with routed.http.stream("POST", "/v1/completions", json=body) as reply:
        routed.process_of("two:latest").kill()
        assert "two:latest ended" in events(reply.read().decode())[-1]["error"]["message"]
    wait_until(
        lambda: routed.statuses()["two:latest"] == {"value": "unloaded", "failed": True, "exit_code": -9}
    )
    assert text_from(routed, "one").startswith("One")
    assert routed.ollama.generate("one", keep_alive=0).done_reason == "unload" and not routed.loaded()


@pytest.mark.targets
def test_a_failed_load_gives_its_cause_and_models_load_and_unload_by_hand(routed):
    text_from(routed, "one")
    failure = routed.post("/v1/completions", model="broken", prompt="a")
    assert failure.status_code == 503 and "is not a GGUF file" in failure.text
    assert [routed.post("/models/unload", model="one").status_code for _ in range(2)] == [200, 400]
    assert "one" not in routed.loaded()
    assert [routed.post("/models/load", model="one").status_code for _ in range(2)] == [200, 400]
    wait_until(lambda: "one" in routed.loaded())


@pytest.mark.targets
def test_this_machine_may_pull_and_delete(tmp_path):
    with mock_hub.serving() as hub, routing(tmp_path, HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="0") as routed:
        hub.publish("o/r", {"m-Q8_0.gguf": (data := write_speaker(tmp_path / "m", "One").read_bytes())})
        remote = {"x-forwarded-for": "192.0.2.1"}  # as a proxy on this machine reports another
        for method, path in ("POST", "/api/pull"), ("DELETE", "/api/delete"):
            assert routed.http.request(method, path, json={"model": "o/r"}, headers=remote).status_code == 403
        assert "not a hub name" in routed.post("/api/pull", model=str(tmp_path / "m")).json()["error"]
        *_, whole, last = routed.ollama.pull("hf.co/o/r", stream=True)
        assert (whole.completed, last.status) == (len(data), "success")
        with routed.http.stream("POST", "/api/generate", json={"model": "o/r", "prompt": "Hi"}) as reply:
            assert json.loads(next(reply.iter_lines()))["response"].startswith("One")
        assert routed.ollama.delete("o/r").status == "success" and not routed.statuses()
        hub.withheld.add("m-Q8_0.gguf")
        with pytest.raises(ResponseError, match="does not serve it"):
            routed.ollama.pull("o/r")


@pytest.mark.targets
def test_a_model_ends_with_a_router_that_is_killed(tmp_path):
    write_speaker(tmp_path / "one.gguf", "One")
    with routing(tmp_path, "--models-dir", tmp_path) as routed:
        text_from(routed, "one")
        model = routed.process_of("one")
        routed.process.kill()
        wait_until(lambda: not model.is_running() or model.status() == psutil.STATUS_ZOMBIE)
