"""Pictures in every dialect, and where a server lets them come from."""

import base64
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ringlet.backends.reference.backend import REFERENCE
from ringlet.server.pictures import MediaPolicy
from tests.support.serving import serving
from tests.support.vision import noise, saved, write_model

PNG = saved(noise(83, 45))
DATA = base64.b64encode(PNG).decode()
URL = f"data:image/jpeg;base64,{DATA}"  # Clients often name the wrong type.
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
INPUT = {"type": "input_image", "image_url": URL}


def user(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ringlet.llm.loaded_model.open_backend", lambda config: REFERENCE)
        path = write_model("qwen3vl", tmp_path_factory.mktemp("vision"))
        with serving(path, context=512, options={"temperature": 0, "max_tokens": 5}) as served:
            yield served


def ask(served, *urls):
    return served.post(
        "/v1/chat/completions", messages=user(*({"type": "image_url", "image_url": {"url": x}} for x in urls))
    )


@pytest.fixture
def prompts(served, monkeypatch):
    """The prompts that reach the engine."""
    seen, submit = [], served.service.worker.submit
    monkeypatch.setattr(
        served.service.worker, "submit", lambda job: (seen.append(job.tasks[0].prompt), submit(job))
    )
    return seen


def keys(prompts):
    return [(prompt.ids, [tile.digest for tile in prompt.media.tiles]) for prompt in prompts]


def refusal(response):
    assert response.status_code == 400
    return response.json()["error"]["message"]


def test_every_dialect_shows_the_model_the_same_picture(served, prompts):
    ask(served, base64.b64encode(saved(noise(83, 45, seed=1))).decode())
    assert "warning" not in (first := ask(served, URL)).json()
    served.anthropic.messages.create(model="any", max_tokens=5, messages=user(BLOCK))
    question = [{"role": "user", "content": [INPUT, {"type": "input_text", "text": "What?"}]}]
    served.openai.responses.create(model="any", input=question)
    served.ollama.generate("any", "What?", images=[PNG])
    served.ollama.chat("any", [{"role": "user", "content": "What?", "images": [PNG]}])
    other, *same = keys(prompts)
    assert same == same[:1] * 5 and other != same[0]
    counted = served.anthropic.messages.count_tokens(model="any", messages=user(BLOCK))
    assert counted.input_tokens == first.json()["usage"]["prompt_tokens"] > 60
    assert served.http.get("/props").json()["modalities"]["vision"]
    assert "vision" in served.ollama.show("any").capabilities


def test_a_tool_result_keeps_its_picture_between_its_texts(served, prompts):
    before, after = ({"type": "text", "text": word} for word in ("before", "after"))
    result = {"type": "tool_result", "tool_use_id": "1", "content": [before, BLOCK, after], "is_error": True}
    output = {"type": "function_call_output", "call_id": "1", "output": [before, INPUT, after]}
    served.post("/v1/messages", messages=[{"role": "user", "content": [result]}]).raise_for_status()
    served.post("/v1/responses", input=[output]).raise_for_status()
    for prompt in prompts:
        (tile,), decode = prompt.media.tiles, served.service.model.tokenizer.decode
        assert decode(prompt.ids[: tile.start]).endswith("before<|vision_start|>")
        assert decode(prompt.ids[tile.stop :]).startswith("<|vision_end|>after")
    assert len(prompts) == 2


def test_a_document_keeps_its_picture(served, prompts):
    source = {"type": "content", "content": [{"type": "text", "text": "before"}, BLOCK]}
    document = {"type": "document", "title": "Title", "source": source}
    assert "warning" not in served.post("/v1/messages", messages=user(document)).json()
    (tile,) = prompts[0].media.tiles
    text = served.service.model.tokenizer.decode(prompts[0].ids[: tile.start])
    assert text.endswith("Title\nbefore<|vision_start|>")


@pytest.mark.parametrize("sees", [True, False])
def test_the_reply_says_that_a_picture_named_by_a_file_id_was_left_out(served, prompts, monkeypatch, sees):
    monkeypatch.setattr(served.service.model, "sees_pictures", sees)
    block = {"type": "image", "source": {"type": "file", "file_id": "1"}}
    replies = (
        served.post("/v1/messages", messages=user(block)),
        served.post("/v1/responses", input=user({"type": "input_image", "file_id": "1"})),
    )
    for reply, prompt in zip(replies, prompts, strict=True):
        text = served.service.model.tokenizer.decode(prompt.ids)
        for remark in reply.json()["warning"], text:
            assert "was left out" in remark and ("reads only text" in remark) != sees


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        ([URL, URL[:-400]], "Picture 2 is damaged"),
        (["data:image/png;base64,AAAA"], "no PNG, JPEG"),
        ([base64.b64encode(saved(noise(9, 9), "TIFF")).decode()], "no PNG, JPEG"),
        (["data:,é"], "not in base64"),
        (["AAAA"] * 257, "256 pictures"),
        ([URL[:-400]] * 9, "context"),  # It is refused before any picture is decoded.
    ],
)
def test_a_bad_picture_is_a_400_that_names_the_cause(served, urls, cause):
    assert cause in refusal(ask(served, *urls))


def allow(served, monkeypatch, **policy):
    monkeypatch.setattr(served.service, "config", replace(served.service.config, media=MediaPolicy(**policy)))


def test_files_are_read_only_under_the_media_path(served, prompts, monkeypatch, tmp_path):
    (folder := tmp_path / "media").mkdir()
    for path in folder / "a b.png", tmp_path / "secret.png":
        path.write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "secret.png")
    assert "--media-path" in refusal(ask(served, f"file://{folder}/a b.png"))
    refusal(ask(served, str(folder / "a b.png")))
    allow(served, monkeypatch, folder=folder)
    ask(served, "file://a%20b.png", URL).raise_for_status()
    assert len({tile.digest for tile in prompts[0].media.tiles}) == 1
    for name in "../secret.png", tmp_path / "secret.png", "link.png", "a%00", "a" * 999:
        assert "There is no file" in refusal(ask(served, f"file://{name}"))


def test_urls_are_fetched_only_as_the_flags_allow(served, prompts, monkeypatch):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            targets = {"/moved": "/a.png", "/loop": "/loop", "/file": "file:a.png"}
            self.send_response(302 if self.path in targets else 200 if self.path == "/a.png" else 404)
            self.send_header("location", targets.get(self.path, ""))
            self.end_headers()
            self.wfile.write(PNG * (self.path == "/a.png"))

    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        root = f"http://127.0.0.1:{host.server_port}"
        assert "--media-urls" in refusal(ask(served, f"{root}/a.png"))
        allow(served, monkeypatch, urls=True)
        assert "private" in refusal(ask(served, f"{root}/a.png")) and not asked
        allow(served, monkeypatch, private_urls=True)
        ask(served, f"{root}/moved", URL).raise_for_status()
        assert len({tile.digest for tile in prompts[0].media.tiles}) == 1
        for path, cause in ("loop", "redirects too often"), ("file", "no HTTP address"), ("gone", "404"):
            assert cause in refusal(ask(served, f"{root}/{path}"))
        host.shutdown()


def test_ollamas_form_of_a_picture_in_a_chat_completion_is_logged(served, caplog):
    messages = [{"role": "user", "content": "Hi", "images": [URL]}]
    assert served.post("/v1/chat/completions", messages=messages, max_tokens=1).status_code == 200
    assert "'images' is not supported" in caplog.text
