"""Sliding layers give up their old pages: against a pretend device, then in a model."""

import random

import pytest
import torch

from ringlet.backends.reference.backend import REFERENCE
from ringlet.engine import SamplingParams
from ringlet.engine.planning.budget import RESERVE, Usage
from ringlet.graph.ops.state import PAGE
from ringlet.weights import WeightFile
from tests.engine.test_prefixes import Rig
from tests.support.engines import logits_of, new_engine, new_placement, set_free_memory
from tests.support.model_files import FLOAT_TOLERANCE, Converted, relative_error, rewritten
from tests.support.pretend import alone

LONG = random.Random(0).choices(range(256), k=450)


@pytest.mark.parametrize("seed", range(12))
def test_every_token_finds_its_own_window(seed):
    chance, requests = random.Random(seed), []
    rig = Rig(None, chance.choice([16, 40]), chance.randint(1, 3), window=chance.choice([1, 21, 64, 66, 130]))
    for _ in range(12):
        start = chance.choice([[], *(request.token_ids for request in requests)])[: chance.randint(0, 600)]
        requests.append(rig.submit([start, chance.choices(range(99), k=chance.randint(1, 300))], 20))
        for _ in range(chance.randint(0, 25)):
            rig.step()
    while rig.scheduler.running or rig.scheduler.waiting:
        rig.step()
    assert all(r.tokens == alone(r.token_ids[: r.prompt_length], 20) for r in requests)


def test_a_waiting_prefill_keeps_its_window_while_others_pass():
    """The older request takes all of each step, and goes round the pool."""
    rig = Rig(None, slots=2, window=100)
    rig.ask([[1] * 300])
    requests = rig.submit([[2] * 2000]), rig.submit([[1] * 300, [3] * 50])
    while rig.scheduler.running or rig.scheduler.waiting:
        rig.step()
    assert requests[1].num_cached_tokens == 300
    assert all(r.tokens == alone(r.token_ids[: r.prompt_length], 4) for r in requests)


def test_a_prefix_serves_as_far_as_its_window_is_whole():
    rig, first, second = Rig(None, slots=1, window=100), [1] * 1000, [2] * 1000
    rig.ask([first])
    assert rig.ask([first]).num_cached_tokens == 1001
    assert rig.ask([first[:900]]).num_cached_tokens == 900
    assert rig.ask([first[:300]]).num_cached_tokens == 0
    rig.ask([second])
    assert rig.ask([first]).num_cached_tokens == 0
    assert rig.ask([first]).num_cached_tokens == 1001


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """A sliding layer and a full one."""
    folder = tmp_path_factory.mktemp("windows")
    path = Converted("gemma3-capped").write(folder)
    return WeightFile(rewritten(path, folder / "long.gguf", {"gemma3.context_length": 1 << 17}))


@pytest.mark.parametrize("kernels", [False, True])
def test_a_model_on_a_small_pool_scores_as_on_a_whole_one(file, kernels, cpu_backend):
    ids = (LONG * 2)[:800]
    whole = new_engine(file, REFERENCE, context=832)
    engine = new_engine(
        file, cpu_backend if kernels else REFERENCE, context=2048, max_num_seqs=1, max_prefill_tokens=128
    )
    assert whole.runner.budget.swa_pages == 0 < engine.runner.budget.swa_pages * PAGE < len(ids)
    for pools in engine.runner.workspaces[0].caches.values():
        for pool in pools:
            pool[...] = torch.nan
    expected = logits_of(whole, ids)
    for length, reused in (790, 0), (800, 790):
        request = engine.submit(ids[:length], SamplingParams(), max_tokens=1, boundaries=[], logprobs=True)
        while engine.busy:
            engine.step()
        tokens, logprobs = zip(*request.logprobs[0].top_logprobs, strict=True)
        wanted = expected[length - 1].log_softmax(0)[list(tokens)]
        torch.testing.assert_close(torch.tensor(logprobs), wanted, atol=0.01, rtol=0)
        assert request.num_cached_tokens == reused
    assert relative_error(expected, logits_of(engine, ids)) < FLOAT_TOLERANCE


@pytest.mark.parametrize("megabytes", [8, 24, 100])
def test_the_budget_counts_what_is_allocated_and_spends_the_rest_on_context(file, megabytes, monkeypatch):
    set_free_memory(monkeypatch, lambda device: RESERVE + (megabytes << 20))
    placement = new_placement(file, REFERENCE)
    budget, (stage,) = placement.budget(), placement.plan.stages
    usage = Usage.of(stage, budget.pages, budget.slots, budget.prefill_tokens)
    caches = new_engine(file, REFERENCE).runner.workspaces[0].caches
    assert usage.kv_cache == sum(pool.nbytes for pools in caches.values() for pool in pools)
    assert 0 <= stage.free_bytes - sum(usage) < stage.page_bytes
    assert 0 < budget.swa_pages < budget.pages / 2
