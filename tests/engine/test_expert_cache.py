"""`--moe-cache-mib`: the host's experts that tokens choose most have copies on the GPU."""

import numpy as np
import pytest

from benchmarks import synth_gguf
from ringlet.backends.base import ScheduledSeq
from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.cases.experts import random_experts
from ringlet.engine.worker import expert_cache
from ringlet.engine.worker.expert_cache import ExpertCaches, choose_swaps
from ringlet.graph.ops.expert_cache import MISSING, ExpertCache
from ringlet.weights import WeightFile
from tests.support.engines import absent_gpu, configured, logits_of, new_engine, new_placement, read_logits
from tests.support.model_files import FLOAT_TOLERANCE, PROMPT, relative_error

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """One layer of 64 experts, of which 42 fit in a MiB."""
    path = tmp_path_factory.mktemp("cache") / "model.gguf"
    shape = synth_gguf.Shape("qwen35moe", 1, 64, 64, 1, 1, 64, 260, 1, 2, 32, experts=64, used=8)
    synth_gguf.write(path, shape, "F16", 0, 0)
    return WeightFile(path)


def test_chosen_experts_move_to_the_gpu_and_no_logit_changes(file, kernel_backend, monkeypatch):
    for name, value in ("PERIOD", 1), ("LEAD_COUNT", 0):
        monkeypatch.setattr(expert_cache, name, value)
    device = configured(kernel_backend, n_cpu_moe=1, moe_cache_mib=1, threads=2)
    runner = new_engine(file, device, context=64, max_num_seqs=1).runner
    (cache,) = runner.plan.stages[-1].expert_caches
    expected = logits_of(new_engine(file, REFERENCE, context=64), PROMPT[:1])
    for misses in True, False:
        logits = read_logits(runner, runner.forward([ScheduledSeq(PROMPT[:1], 0, [0], 0, 0)], []), [0])
        assert relative_error(expected, logits.cpu()) < FLOAT_TOLERANCE
        assert (cache.slots[cache.counts > 0] == MISSING).any() == misses


@pytest.mark.parametrize("alternating", [False, True])
def test_a_swap_brings_both_parts_with_their_scales_and_biases(kernel_backend, alternating):
    whole = random_experts("Q4_K", 10, 16, 256, biased=True)
    weights = type(whole)(whole.matrix, whole.scales, whole.bias, 2, alternating)
    cache, store = ExpertCache([weights], 5, 3), kernel_backend.new_store()
    ExpertCaches([cache], kernel_backend, store).swap(cache, np.array([4, 3]), np.array([0, 2]))
    assert cache.slots.tolist() == [MISSING, 1, MISSING, 2, 0]
    copy, slabs = cache.copies[weights], np.array([8, 9, 2, 3, 6, 7] if alternating else [4, 1, 3, 9, 6, 8])
    layout, rows = kernel_backend.repacker, weights.rows(slabs)
    held = layout.restore_rows(layout.make_resident(store, copy.matrix), copy.matrix.type, 256, slice(0, 96))
    assert np.array_equal(held.blocks.cpu(), np.asarray(whole.matrix.pieces[0].blocks)[rows])
    assert np.array_equal(store.constant(copy.scales).cpu(), whole.scales[slabs])
    assert np.array_equal(store.constant(copy.bias).cpu(), whole.bias[rows])


def test_only_a_clear_lead_evicts_an_expert():
    cache = ExpertCache([], 6, 3)
    cache.counts[:] = 20, 1, 90, 30, 50, 2
    assert [each.tolist() for each in choose_swaps(cache)] == [[4], [1]]


@pytest.mark.parametrize(("layers", "experts"), [(1, 42), (0, 0)])
def test_the_budget_holds_the_cache_or_a_note_says_that_there_is_none(file, layers, experts, capsys):
    gpu = configured(absent_gpu("sm_90"), n_cpu_moe=layers)
    plain, caching = (new_placement(file, gpu, context=64, moe_cache_mib=mib) for mib in (0, 1))
    added = caching.plan.stages[-1].weight_bytes - plain.plan.stages[-1].weight_bytes
    caching.announce(caching.budget())
    assert added == experts * 3 * 64 * 64 * 2 and ("no effect" in capsys.readouterr().err) == (not experts)
