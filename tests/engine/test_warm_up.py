"""After warming up, no step waits for its bucket: a larger one stands in while a thread compiles it."""

import threading
from itertools import product

import pytest

from ringlet.backends.base import Bucket
from ringlet.backends.cpu.backend import CpuBackend
from ringlet.engine import SamplingParams
from ringlet.engine.planning.buckets import bucket_for, common_buckets
from ringlet.engine.worker.backbones import Backbones
from ringlet.weights import WeightFile
from tests.support.engines import backend_for, new_engine
from tests.support.model_files import PROMPT, Converted


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return WeightFile(Converted("qwen35").write(tmp_path_factory.mktemp("warm")))


@pytest.mark.parametrize(("slots", "tokens"), [(1, 128), (3, 512), (32, 2048)])
def test_the_common_buckets_hold_a_lone_request_exactly_and_any_step_somehow(slots, tokens):
    common = common_buckets(slots, tokens)
    assert {Bucket(1, 0), *(bucket_for(0, count) for count in range(1, tokens + 1))} <= {*common}
    for decodes, prefill in product(range(slots), (0, 1, tokens)):
        assert any(each.decodes >= decodes and each.prefill >= prefill for each in common)


def test_a_step_takes_the_smallest_larger_bucket_until_its_own_is_compiled():
    small, go, compiled = Bucket(1, 16), threading.Event(), []

    def compile(bucket):
        assert bucket != small or go.wait(60)
        compiled.append(bucket)
        return [bucket]

    backbones = Backbones(compile)
    for bucket in Bucket(0, 32), Bucket(8, 512), Bucket(8, 128):
        backbones.exactly(bucket)
    assert backbones.without_waiting(small) is None
    backbones.allow_stand_ins()
    assert [backbones.without_waiting(small) for _ in range(2)] == [[Bucket(8, 128)]] * 2
    go.set()
    backbones._pending[small].result()
    assert backbones.without_waiting(small) == [small] and compiled.count(small) == 1


def test_replies_are_the_same_from_a_bucket_that_stands_in(file):
    replies = []
    for warm in False, True:
        engine = new_engine(file, backend_for("cpu"), context=256, max_num_seqs=4, max_prefill_tokens=128)
        if warm:
            engine.warm_up()
        requests = []
        for length in 3, 17, 70:
            requests.append(engine.submit(PROMPT[:length], SamplingParams(temperature=0), max_tokens=5))
            engine.step()
        assert bool(engine.runner._backbones._pending) == warm
        while engine.busy:
            engine.step()
        replies.append([request.tokens for request in requests])
        engine.close()
    assert replies[0] == replies[1]


def test_a_first_reply_hands_all_its_kernels_to_the_compiler_at_once(file, monkeypatch):
    batches = []
    monkeypatch.setattr(CpuBackend, "compile_kernels", lambda self, x: batches.append({y.name for y in x}))
    engine = new_engine(file, backend_for("cpu"), context=256)
    engine.run_until_done(engine.submit(PROMPT[:9], SamplingParams(), max_tokens=3))
    (names,) = batches
    assert {"attend_many_queries", "attend_one_query", "sample_token"} <= names
