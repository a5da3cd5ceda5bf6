"""Ctrl-C and `fork` at moments that nobody chose."""

import os
import random
import signal
import sys
import threading
from itertools import count

import pytest
import torch

import ringlet
from ringlet.engine.worker.model_runner import ModelRunner
from tests.support.scripted import SENTENCE


@pytest.fixture(autouse=True)
def default_handler():
    """A shell starts its background jobs with Ctrl-C ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def interrupted(call, moment):
    """Send Ctrl-C at the given call or return of a function inside `call`. Return how many there were."""
    moments = count()

    def profile(frame, event, argument):
        # Python runs no signal handler between entering a C call, such as a lock's `__exit__`, and the call.
        if event != "c_call" and next(moments) == moment:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return next(moments)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_spares_the_model_and_its_other_replies(model):
    def generate():
        model.generate("a", max_tokens=2)

    generate()
    moments, interruptions = interrupted(generate, -1), 0
    for moment in random.Random(0).sample(range(moments), 100):
        other = model.stream("\n")
        try:
            interrupted(generate, moment)
        except KeyboardInterrupt:
            interruptions += 1
        exclusive = model._model.driver._exclusive
        assert not (exclusive._lock.locked() or exclusive._turnstile.locked())
        assert "".join(other) == SENTENCE
    assert interruptions > 90 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert model._model.driver.open_engine().occupancy().pages_in_use == 0


def test_a_second_ctrl_c_does_not_wait_for_the_step(model, monkeypatch):
    def forward(*arguments):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        pytest.fail("The step went on.")

    monkeypatch.setattr(ModelRunner, "forward", forward)
    with pytest.raises(KeyboardInterrupt) as caught:
        model.generate("a")
    assert caught.value.__context__ is None


def in_child(check):
    if not (child := os.fork()):
        signal.alarm(60)  # This turns a hang into a failure.
        try:
            os._exit(not check())
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_may_use_the_model_unless_it_was_forked_in_mid_use(model, monkeypatch):
    def is_refused():
        with model, pytest.raises(ringlet.InputError, match="Load the model in it"):
            model.generate("\n")
        return True

    assert model.generate("\n").text == SENTENCE
    assert in_child(lambda: model.generate("\n").text == SENTENCE)
    meeting, forward = threading.Barrier(2), ModelRunner.forward

    def waits(*arguments):
        meeting.wait(120), meeting.wait(120)
        return forward(*arguments)

    monkeypatch.setattr(ModelRunner, "forward", waits)
    (thread := threading.Thread(target=model.generate, args=["a"], kwargs={"max_tokens": 1})).start()
    meeting.wait(120)
    refused = in_child(is_refused)
    meeting.wait(120)
    thread.join()
    assert refused


@pytest.mark.parametrize("device", [torch.device("cpu"), torch.device("cpu", 0)])
def test_a_device_may_be_pytorchs(scripted_file, device):
    with ringlet.load(scripted_file, device=device) as model:
        assert model.generate("\n").text == SENTENCE
