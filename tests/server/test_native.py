"""llama-server's own routes, `suffix`, and `previous_response_id`."""

import pytest

from ringlet.errors import InputError
from ringlet.gguf import Metadata
from ringlet.server.dialects import response_store
from ringlet.server.infill import fim_tokens
from tests.support.scripted import SENTENCE, SENTENCE_IDS, write_scripted
from tests.support.serving import HELLO, events, serving, wait_until
from tests.support.vocabularies import vocabulary


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """Its FIM tokens are single characters. After MID, a newline, it says its sentence."""
    roles = {"pre": "<", "suf": ">", "mid": "\n", "rep": "@", "sep": "#"}
    keys = {f"tokenizer.ggml.fim_{role}_token_id": ord(text) for role, text in roles.items()}
    with serving(write_scripted(tmp_path_factory.mktemp("fim") / "coder.gguf", keys), context=128) as served:
        yield served


def test_completion(served):
    reply = served.post("/completion", prompt=["Hi", 10], return_tokens=True, n_probs=2, n_predict=-1).json()
    assert (reply["content"], reply["tokens"], reply["prompt"]) == (SENTENCE, SENTENCE_IDS, "Hi\n")
    assert [each["id"] for each in reply["completion_probabilities"]] == SENTENCE_IDS
    batch = served.post("/completion", prompt=["\n", "a", "!"], n_predict=4, stop=" quick").json()
    assert [(each["content"], each["stop_type"], each["stopping_word"]) for each in batch] == [
        ("[bold]The", "word", " quick"), ("baba", "limit", ""), (".", "eos", "")
    ]  # fmt: skip
    stream = served.post("/completion", prompt="\n", stream=True).text
    *pieces, last = events(stream)
    assert "".join(piece["content"] for piece in pieces) == SENTENCE and "[DONE]" not in stream
    assert (last["stop"], last["content"], last["tokens_predicted"]) == (True, "", len(SENTENCE_IDS))


def test_no_tokens_still_fills_the_cache(served):
    body = {"prompt": "z" * 200, "n_predict": 0, "response_fields": ["content", "timings/cache_n", "none"]}
    first, second = (served.post("/completion", **body).json() for _ in range(2))
    assert first == {"content": "", "timings/cache_n": 0} and second["timings/cache_n"] >= 192


def test_infill_has_llama_cpps_layout_and_keeps_what_is_near_the_cursor(coder):
    extra = [{"filename": "f", "text": "X"}]
    reply = coder.post("/infill", input_prefix="P", input_suffix="S", prompt="m", input_extra=extra).json()
    assert (reply["prompt"], reply["content"]) == ("@myproject\n#f\nX#filename\n<Pm>S\n", SENTENCE)
    long = coder.post(
        "/infill", input_prefix="p" * 200 + "P", input_suffix="S" + "s" * 200, input_extra=extra
    )
    assert long.json()["prompt"] == "<" + "p" * 81 + "P>S" + "s" * 26 + "\n"
    assert coder.post("/v1/completions", prompt="a", suffix="a").json()["choices"][0]["text"] == SENTENCE
    assert coder.ollama.generate("m", "a", suffix="a").response == SENTENCE
    shown = coder.ollama.show("m")
    assert "insert" in shown.capabilities and shown.modelinfo["llama.context_length"] == 128


def test_fim_tokens_are_found_by_text_and_their_lack_is_named(served):
    words = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    assert fim_tokens(Metadata(vocabulary(words=words))) == {"pre": 261, "suf": 262, "mid": 263}
    assert fim_tokens(Metadata(vocabulary(words=words[:2]))) == {}
    assert served.post("/infill", input_prefix="", input_suffix="").status_code == 501


def test_slots_show_the_running_replies(served):
    def busy():
        return [slot["is_processing"] for slot in served.http.get("/slots").json()]

    served.wait_until_idle()
    assert busy() == [False] * 4 and served.http.get("/slots?fail_on_no_slot=1").status_code == 200
    with served.http.stream("POST", "/completion", json={"prompt": "a", "n_cmpl": 128, "stream": True}):
        wait_until(lambda: all(busy()) and served.http.get("/slots?fail_on_no_slot=1").status_code == 503)
    assert served.post("/slots/0?action=save").status_code == 501


def test_a_response_continues_a_previous_one(served):
    create = served.openai.responses.create
    with served.openai.responses.stream(model="m", input="Hello", instructions="Only now.") as stream:
        second = create(model="m", input="Hello", previous_response_id=stream.get_final_response().id)
    third = create(model="m", input="Hello", previous_response_id=second.id, store=False)
    history = 2 * [*HELLO, {"role": "assistant", "content": SENTENCE}] + HELLO
    assert third.usage.input_tokens == create(model="m", input=history).usage.input_tokens
    assert "not found" in served.post("/v1/responses", input="Hi", previous_response_id=third.id).text


def test_the_least_recently_used_response_is_forgotten(monkeypatch):
    monkeypatch.setattr(response_store, "MAX_STORED_BYTES", 3000)
    store, items = response_store.ResponseStore(), [{"content": "x" * 1000}]
    for id in "abc":
        store.put(id, items)
        assert store.get("a") == items
    with pytest.raises(InputError, match="not found"):
        store.get("b")
