"""A request's `lora`, and /lora-adapters."""

import pytest

from tests.support.adapters import Lora
from tests.support.model_files import Converted
from tests.support.serving import HELLO, serving


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = Converted("llama").write(tmp_path_factory.mktemp("lora"))
    with serving(model, context=128, lora={Lora().write(model): 1, Lora(rank=2).write(model): 0}) as served:
        yield served


def reply(served, **body):
    answer = served.post(
        "/completion", prompt=[5, 6, 7], n_predict=8, temperature=0, return_tokens=True, **body
    )
    return tuple(answer.json()["tokens"])


def test_a_request_chooses_its_adapters_and_a_post_chooses_for_later_ones(served):
    def listed():
        return [tuple(each.values()) for each in served.http.get("/lora-adapters").json()]

    assert listed() == [(0, "lora-4.gguf", 1), (1, "lora-2.gguf", 0)]
    choices = [{"id": 0, "scale": 1}], [{"id": 1, "scale": 2}], [{"id": 0, "scale": 0}]
    first, second, neither = (reply(served, lora=choice) for choice in choices)
    assert len({first, second, neither}) == 3 and reply(served) == reply(served, lora=[]) == first
    assert served.http.post("/lora-adapters", json=choices[1]).json() == {"success": True}
    assert listed() == [(0, "lora-4.gguf", 0), (1, "lora-2.gguf", 2)]
    assert (reply(served), reply(served, lora=choices[0])) == (second, first)
    served.http.post("/lora-adapters", json=[])
    assert reply(served) == neither


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ([{"id": 2, "scale": 1}], "no adapter 2; ids run from 0 to 1"),
        ([{"id": -1, "scale": 1}], "no adapter -1"),
        ([{"id": 0, "scale": 1e30}], "keep it within"),
        ([{"id": 0}], "scale: Field required"),
        ({"id": 0, "scale": 1}, "valid list"),
    ],
)
def test_a_bad_choice_is_refused_and_changes_nothing(served, choice, cause):
    before = served.http.get("/lora-adapters").json()
    for answer in (
        served.http.post("/lora-adapters", json=choice),
        served.post("/v1/chat/completions", messages=HELLO, lora=choice, stream=True),
    ):
        assert (answer.status_code, cause in answer.text) == (400, True), answer.text
    assert served.http.get("/lora-adapters").json() == before


def test_a_replica_refuses_to_set_the_scales(served, monkeypatch):
    monkeypatch.setattr(served.service, "is_replica", True)
    assert served.http.post("/lora-adapters", json=[]).status_code == 501
