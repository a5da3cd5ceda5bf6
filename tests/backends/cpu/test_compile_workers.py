"""Worker processes that share the compiling of a model's kernels."""

import os
import time
from functools import partial
from pathlib import Path

import pytest

from ringlet.backends.cpu.core import compile_workers
from ringlet.backends.cpu.core.kernel import Constant, Variant
from ringlet.backends.cpu.core.work import post

VARIANTS = [Variant(post, (tuple, Constant(number))) for number in range(6)]


def sign(folder, fails, variant):
    Path(folder, variant.symbol).write_text(str(os.getpid()))
    if fails:
        raise RuntimeError


@pytest.mark.parametrize("fails", [False, True], ids=["sound", "failing"])
def test_a_worker_names_kernels_as_its_caller_does_and_the_caller_still_gets_all(
    fails, tmp_path, monkeypatch
):
    monkeypatch.setattr(compile_workers, "count_cores", lambda: 2)
    in_turn = compile_workers.own_share(VARIANTS, partial(sign, tmp_path, fails))
    first, deadline = next(in_turn), time.monotonic() + 60
    while len(list(tmp_path.iterdir())) < (1 if fails else 5):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert sorted([first, *in_turn], key=VARIANTS.index) == VARIANTS
    assert {path.name for path in tmp_path.iterdir()} <= {each.symbol for each in VARIANTS if each != first}
