"""Keys, origins, limits and bad bodies."""

import http.client
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringlet.server import service, uploads
from ringlet.server.access import AccessPolicy
from ringlet.server.body import MAX_CONTAINERS, MAX_VALUES
from ringlet.server.dialects import DIALECTS
from ringlet.server.queries import GETS, POSTS
from tests.support.scripted import SENTENCE
from tests.support.serving import HELLO, serving


def test_the_key_covers_every_route_but_health(scripted_file):
    with serving(scripted_file, access=AccessPolicy(["one", "two"])) as served:
        statuses = {path: served.http.get(path).status_code for path in [*GETS, "/metrics", "/nothing"]}
        statuses |= {path: served.post(path).status_code for path in [*POSTS, *DIALECTS]}
        assert [path for path, status in statuses.items() if status != 401] == ["/health", "/v1/health"]
        assert served.post("/v1/messages").json()["type"] == "error"
        for headers, status in [
            ({"authorization": "Bearer one"}, 200),
            ({"x-api-key": "two"}, 200),
            ({"authorization": "Bearer on"}, 401),
            ({"x-api-key": "é".encode()}, 401),
        ]:
            assert served.http.get("/props", headers=headers).status_code == status


def test_other_sites_are_refused_unless_named(served, scripted_file):
    def call(served, **headers):
        return served.http.post("/tokenize", json={"content": ""}, headers=headers)

    assert call(served, origin=served.url).status_code == 200
    assert call(served, origin="http://site.test").status_code == 403
    assert call(served, origin="http://site.test", host="site.test").status_code == 403
    with serving(scripted_file, access=AccessPolicy(origins=["http://site.test"])) as open_to_one:
        allowed = call(open_to_one, origin="http://site.test")
        assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (
            200,
            "http://site.test",
        )
        assert call(open_to_one, origin="http://other.test").status_code == 403


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 403) for host in ["other.example", "localhost.other.example:80", "127.0.0.1.example", "["]),
        *((host, 200) for host in ["localhost:1", "LOCALHOST", "[::1]:80", "host.docker.internal:8080"]),
    ],
)
def test_a_name_that_a_site_could_rebind_is_refused_without_an_origin(served, host, status):
    assert served.http.get("/props", headers={"host": host}).status_code == status


@pytest.mark.parametrize("access", [AccessPolicy(["k"]), AccessPolicy(origins=["https://other.example"])])
def test_a_key_or_a_named_origin_admits_a_proxys_name(scripted_file, access):
    with serving(scripted_file, access=access) as served:
        assert (
            served.http.get("/props", headers={"host": "other.example", "x-api-key": "k"}).status_code == 200
        )


def test_a_prefix_moves_every_route_and_cors_can_be_narrowed(scripted_file):
    access = AccessPolicy(["k"], ["localhost"], cors_methods=["GET"])
    with serving(scripted_file, access=access, routes={"prefix": "/llm", "page": False}) as served:
        assert [served.http.get(path).status_code for path in ("/llm/health", "/llm/props")] == [200, 401]
        served.http.headers["x-api-key"] = "k"
        statuses = [served.http.get(path).status_code for path in ("/llm/props", "/props", "/llm/api.js")]
        assert statuses == [200, 404, 404] and served.http.get("/llm/").text == "Ollama is running"
        assert served.post("/llm/v1/messages").json()["type"] == "error"
        asking = {"origin": "http://localhost:3000", "access-control-request-method": "GET"}
        assert served.http.options("/llm/props", headers=asking).status_code == 200
        for change in {"access-control-request-method": "POST"}, {"origin": "http://localhost.site.test"}:
            assert served.http.options("/llm/props", headers=asking | change).status_code == 400


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", '{"messages": LIST}'),
        ("/v1/chat/completions", '{"messages": [], "tools": LIST}'),
        ("/v1/messages", '{"messages": [{"role": "user", "content": LIST}]}'),
        ("/v1/responses", '{"input": LIST}'),
        ("/v1/completions", '{"prompt": "a", "stop": LIST}'),
        ("/v1/completions", '{"prompt": "a", "logit_bias": LIST}'),
    ],
)
def test_a_long_list_of_wrong_items_is_refused_at_the_first(served, path, body):
    body = body.replace("LIST", str([1] * 200_000)).encode()
    tracemalloc.start()
    try:
        status, peak = served.http.post(path, content=body).status_code, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert status == 400 and peak < 12 * len(body)


def test_values_are_counted_before_parsing_but_not_those_in_strings(served):
    def answer(value):
        return served.http.post("/tokenize", content=f'{{"content": "", "x": {value}}}')

    assert "objects and lists" in answer("[" + "[]," * MAX_CONTAINERS + "0]").text
    assert "objects and lists" in answer("[" + "0," * MAX_VALUES + "0]").text
    assert answer('"\\"' + "[" * 2 * MAX_CONTAINERS + '"').status_code == 200


def test_biases_are_counted_over_all_replies(served, monkeypatch):
    monkeypatch.setattr(service, "MAX_BIASES", 3)
    body = {"prompt": "\n", "logit_bias": {"1": 1, "2": 1}}
    assert [served.post("/v1/completions", **body, n=n).status_code for n in (1, 2)] == [200, 400]


def test_a_large_body_is_refused_before_it_is_read(served, monkeypatch):
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", headers={"content-length": uploads.MAX_BODY_BYTES + 1})
    assert connection.getresponse().status == 413
    connection.close()
    monkeypatch.setattr(uploads, "MAX_BODY_BYTES", 100)
    assert served.http.post("/v1/completions", content=iter([b" " * 60] * 2)).status_code == 413


def test_a_full_queue_is_refused(served, monkeypatch):
    monkeypatch.setattr(service, "MAX_REPLIES", 2)
    assert [served.post("/v1/completions", prompt="\n", n=n).status_code for n in (3, 2, 2)] == [
        429,
        200,
        200,
    ]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "not a JSON object"),
        ('{"temperature": NaN}', "NaN"),
        ('{"x": ' + "[" * 64 + "]" * 64 + "}", "deeper than 64"),
        ("[" * 100_000, "deeper than 64"),
        ("{}", "messages: Field required"),
        ('{"messages": []}', "list of messages"),
        ('{"messages": [{"role": "user", "content": [{"text": 5}]}]}', "messages.0.content.0.text"),
        (json.dumps({"messages": HELLO, "top_p": 2}), "top_p cannot be 2"),
        (json.dumps({"messages": HELLO, "max_tokens": -5}), "max_tokens cannot be -5"),
        (json.dumps({"messages": HELLO, "stop": ["x"] * 65}), "at most 64 stop strings"),
    ],
    ids=lambda value: value[:30],
)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_bad_body_is_told_why(served, path, body, cause):
    reply = served.http.post(path, content=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert cause in reply.json()["error"]["message"]


def test_half_an_emoji_does_not_end_a_conversation(served):
    body = '{"messages": [{"role": "user", "content": "cut \\ud83e"}]}'
    assert "cut \ufffd" in served.http.post("/apply-template", content=body).json()["prompt"]


FIELDS = sorted(
    {name for dialect in DIALECTS.values() for name in dialect.body_model.model_fields} - {"max_tokens"}
)
WORDS = st.sampled_from(["type", "role", "content", "text", "name", "function", "user", "schema", "messages"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-2, 0, 3, 0.5, 3.0]) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=150)
@given(path=st.sampled_from([*DIALECTS, *POSTS]), field=st.sampled_from(FIELDS), value=VALUES)
def test_no_field_can_cause_a_500(served, path, field, value):
    body = {"messages": HELLO, "input": "Hello", "prompt": "\n", "max_tokens": 1, field: value}
    assert served.post(path, **body).status_code in (200, 400)


def test_one_bad_prompt_cancels_only_its_own_request(served):
    assert served.post("/v1/completions", prompt=[[97], [10**6]]).status_code == 400
    assert served.post("/v1/completions", prompt="\n").json()["choices"][0]["text"] == SENTENCE
    served.wait_until_idle()
