"""A template is a stranger's program. Whatever it does, the caller gets one error, and can go on."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ringlet.errors import ModelError
from ringlet.text import template
from ringlet.text.template import render

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
# Two lists of 2**99 leaves, compared in one call into C.
COMPARISON = (
    "{% set n = namespace(a=[], b=[]) %}{% for _ in range(99) %}"
    "{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}"
)


def echo(word):
    return render("{{ word }}", {"word": word})


@pytest.mark.parametrize(
    "source", [LOOPS, COMPARISON, "{{ 9 ** (9 ** 9) }}"], ids=["loops", "C", "compiling"]
)
def test_endless_work_is_stopped(monkeypatch, source):
    with monkeypatch.context() as patch:
        patch.setattr(template, "MAX_SECONDS", 0.1)
        with pytest.raises(ModelError, match=r"does not finish in 0\.1 seconds"):
            render(source, {})
    assert echo("next") == "next"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "out of memory"),
        ("{{ 'a' * 2000000 }}", r"more than 1,04\d,\d+ characters"),
        pytest.param(
            "{{ 'a'.center(2 ** 30) | length }}",
            "out of memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit"),
        ),
    ],
)
def test_greed_is_refused(source, cause):
    with pytest.raises(ModelError, match=cause):
        render(source, {})
    assert echo("next") == "next"


def test_a_larger_input_has_more_time_up_to_a_bound(monkeypatch):
    monkeypatch.setattr(template, "MIN_SECONDS", 0.05)
    monkeypatch.setattr(template, "MAX_SECONDS", 0.1)
    for size, seconds in (0, 0.05), (100_000, 0.1):
        with pytest.raises(ModelError, match=f"does not finish in {seconds} seconds"):
            render(LOOPS, {"history": "a" * size})


def test_a_key_does_not_hide_a_dicts_method():
    assert render("{{ d.role }}{{ d.items() | list | length }}", {"d": {"role": "a", "items": 0}}) == "a2"


def test_a_long_message_has_room():
    assert echo("é\n" * 1_000_000) == "é\n" * 1_000_000


def test_threads_get_their_own_answers():
    words = [str(number) * 9999 for number in range(64)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, words)) == words


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_leaves_no_job_behind():
    echo("started")
    threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            render(LOOPS, {})
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert echo("next") == "next"
