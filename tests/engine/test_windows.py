"""Sliding layers give up their old pages: against a pretend device, then in a model."""

import random

import pytest
import torch

from ringlet.device import CPU, Device
from ringlet.engine import Engine, Sampling
from ringlet.engine.budget import RESERVE, Usage
from ringlet.engine.placement import Placement
from ringlet.ops.batch import PAGE
from ringlet.weights import WeightFile
from tests.engine.test_prefixes import Rig
from tests.support.model_files import FLOAT_TOLERANCE, Converted, relative_error, rewritten
from tests.support.pretend import alone

LONG = random.Random(0).choices(range(256), k=450)


@pytest.mark.parametrize("seed", range(12))
def test_every_token_finds_its_own_window(seed):
    chance, requests = random.Random(seed), []
    rig = Rig(None, chance.choice([16, 40]), chance.randint(1, 3), window=chance.choice([1, 21, 64, 66, 130]))
    for _ in range(12):
        start = chance.choice([[], *(request.known for request in requests)])[: chance.randint(0, 600)]
        requests.append(rig.submit([start, chance.choices(range(99), k=chance.randint(1, 300))], 20))
        for _ in range(chance.randint(0, 25)):
            rig.step()
    while rig.scheduler.running or rig.scheduler.waiting:
        rig.step()
    assert all(r.tokens == alone(r.known[: r.prompt_length], 20) for r in requests)


def test_a_waiting_prefill_keeps_its_window_while_others_pass():
    """The older request takes all of each step, and goes round the pool."""
    rig = Rig(None, slots=2, window=100)
    rig.ask([[1] * 300])
    requests = rig.submit([[2] * 2000]), rig.submit([[1] * 300, [3] * 50])
    while rig.scheduler.running or rig.scheduler.waiting:
        rig.step()
    assert requests[1].reused == 300
    assert all(r.tokens == alone(r.known[: r.prompt_length], 4) for r in requests)


def test_a_prefix_serves_as_far_as_its_window_is_whole():
    rig, first, second = Rig(None, slots=1, window=100), [1] * 1000, [2] * 1000
    rig.ask([first])
    assert rig.ask([first]).reused == 1001
    assert rig.ask([first[:900]]).reused == 900
    assert rig.ask([first[:300]]).reused == 0
    rig.ask([second])
    assert rig.ask([first]).reused == 0
    assert rig.ask([first]).reused == 1001


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """A sliding layer and a full one."""
    folder = tmp_path_factory.mktemp("windows")
    path = Converted("gemma3-capped").write(folder)
    return WeightFile(rewritten(path, folder / "long.gguf", {"gemma3.context_length": 1 << 17}))


@pytest.mark.parametrize("kernels", [False, True])
def test_a_model_on_a_small_pool_scores_as_on_a_whole_one(file, kernels, cpu_device):
    ids = (LONG * 2)[:800]
    whole = Engine(file, CPU, context=832)
    engine = Engine(file, cpu_device if kernels else CPU, context=2048, sequences=1, step_tokens=128)
    assert whole.runner.budget.twins == 0 < engine.runner.budget.twins * PAGE < len(ids)
    for pools in engine.runner.workspaces[0].caches.values():
        for pool in pools:
            pool.fill_(torch.nan)
    expected = whole.logits(ids)
    for length, reused in (790, 0), (800, 790):
        request = engine.submit(ids[:length], Sampling(), max_tokens=1, boundaries=[], scores=True)
        while engine.busy:
            engine.step()
        tokens, logprobs = zip(*request.scores[0].likeliest, strict=True)
        wanted = expected[length - 1].log_softmax(0)[list(tokens)]
        torch.testing.assert_close(torch.tensor(logprobs), wanted, atol=0.01, rtol=0)
        assert request.reused == reused
    assert relative_error(expected, engine.logits(ids)) < FLOAT_TOLERANCE


@pytest.mark.parametrize("megabytes", [8, 24, 100])
def test_the_budget_counts_what_is_allocated_and_spends_the_rest_on_context(file, megabytes, monkeypatch):
    monkeypatch.setattr(Device, "free_memory", lambda device: RESERVE + (megabytes << 20))
    placement = Placement(file, CPU)
    budget, (stage,) = placement.budget(), placement.plan.stages
    usage = Usage.of(stage, budget.pages, budget.slots, budget.prefill_tokens)
    caches = Engine(file, CPU).runner.workspaces[0].caches
    assert usage.keys_and_values == sum(pool.nbytes for pools in caches.values() for pool in pools)
    assert 0 <= stage.free_bytes - sum(usage) < stage.page_bytes
    assert 0 < budget.twins < budget.pages / 2
