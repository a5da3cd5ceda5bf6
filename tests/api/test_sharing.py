"""One model under several readers, and its way out of abandoned replies, failures and closing."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from ringlet import DeviceError, InputError
from ringlet.engine.worker.model_runner import ModelRunner
from tests.support.scripted import SENTENCE


def engine_of(model):
    return model._model.driver._engine


def before_next_forward(monkeypatch, action):
    forward = ModelRunner.forward

    def once(*arguments):
        monkeypatch.setattr(ModelRunner, "forward", forward)
        action()
        return forward(*arguments)

    monkeypatch.setattr(ModelRunner, "forward", once)


def test_interleaved_streams_keep_their_own_text_and_stops(model):
    letters, words = model.stream("a", max_tokens=20), model.stream("\n", stop=" :fox")
    assert (next(letters), next(words)) == ("b", "[bold]The")
    assert model.generate("b", max_tokens=8).text == "abababab"
    assert "".join(letters) == "ab" * 9 + "a"
    assert "".join(words) == " quick brown"


@pytest.mark.parametrize("pieces_read", [0, 2])
def test_an_abandoned_stream_is_cancelled(model, pieces_read):
    endless = model.stream("a")
    for _ in range(pieces_read):
        next(endless)
    del endless
    assert model.generate("\n").text == SENTENCE
    assert not engine_of(model).busy


def test_a_stream_may_be_dropped_in_the_middle_of_a_step(model, monkeypatch):
    streams = [model.stream("a")]
    before_next_forward(monkeypatch, streams.clear)
    assert model.generate("\n").text == SENTENCE
    assert not engine_of(model).busy


def test_a_bad_prompt_cancels_the_rest_of_its_batch(model):
    with pytest.raises(InputError):
        model.generate(["a", ""])
    assert model.generate("\n").text == SENTENCE
    assert not engine_of(model).busy


def test_threads_share_a_model(model):
    def ask(length):
        return model.generate("a", max_tokens=length).text, "".join(model.stream("\n"))

    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(ask, range(2, 18, 2)))
    assert replies == [("ba" * pairs, SENTENCE) for pairs in range(1, 9)]


@pytest.mark.parametrize("error", [KeyboardInterrupt, DeviceError])
def test_a_broken_step_ends_one_call_and_spares_the_others(model, monkeypatch, error):
    def fail():
        raise error

    other = model.stream("\n")
    first = next(other)
    before_next_forward(monkeypatch, fail)
    with pytest.raises(error):
        model.generate("a")
    assert first + "".join(other) == SENTENCE
    assert not engine_of(model).busy


def test_closing_frees_the_engine_and_refuses_further_work(model):
    engine, open_stream = weakref.ref(engine_of(model)), model.stream("a")
    model.close()
    model.close()
    gc.collect()
    assert engine() is None
    for use in (lambda: next(open_stream), lambda: model.generate("a"), lambda: model.logits([1])):
        with pytest.raises(InputError, match="closed"):
            use()
