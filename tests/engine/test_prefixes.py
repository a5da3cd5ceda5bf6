"""The prefix cache: its bookkeeping against a pretend device, then whole models against cold runs."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ringlet.backends.reference.backend import REFERENCE
from ringlet.config import EngineConfig
from ringlet.engine import SamplingParams, SamplingRequest
from ringlet.engine.core.scheduler import Scheduler
from ringlet.engine.kv_cache.prefix_cache import MIN_CHECKPOINT_GAP, TAIL
from ringlet.engine.kv_cache.sliding_window import count_swa_pages
from ringlet.engine.planning.budget import RESERVE, Budget
from ringlet.engine.planning.host_cache import HostCacheConfig
from ringlet.graph.ops.state import PAGE
from ringlet.weights import WeightFile
from tests.support.engines import backend_for, empty, new_engine, new_plan, set_free_memory
from tests.support.model_files import PROMPT, Converted
from tests.support.pretend import END, PretendDevice, alone


class Rig:
    """Reads each token one step late, as on a GPU."""

    def __init__(self, host_states, pages=200, slots=4, prefill_tokens=100, window=0, host_pages=0):
        swa_pages = window and count_swa_pages(window, slots, prefill_tokens)
        self.scheduler = Scheduler(
            pages=pages,
            slots=slots,
            prefill_tokens=prefill_tokens,
            host_states=host_states,
            host_pages=host_pages,
            window=window,
            swa_pages=swa_pages,
        )
        self.device, self._unread = PretendDevice(recurrent=host_states is not None, window=window), {}

    def submit(self, messages, max_tokens=4):
        ends = [sum(map(len, messages[: i + 1])) for i in range(len(messages))]
        prompt = [token for message in messages for token in message] + [99, 98]
        self.scheduler.waiting.append(
            request := SamplingRequest(prompt, SamplingParams(), max_tokens, {END}, ends)
        )
        return request

    def step(self):
        step = self.scheduler.schedule()
        drawn, self._unread = self._unread, self.device.run(step) if step else {}
        for request, token in drawn.items():
            if not request.finish_reason:
                request.accept(token)
                if request.finish_reason:
                    self.scheduler.remove(request)

    def cancel(self, request):
        request.finish_reason = request.finish_reason or "cancelled"
        self.scheduler.remove(request)

    def ask(self, messages):
        request = self.submit(messages)
        while not request.finish_reason:
            self.step()
        assert request.tokens == alone(request.token_ids[: request.prompt_length], 4)
        return request


@settings(max_examples=80)
@given(
    seed=st.integers(0, 10**6),
    pages=st.integers(6, 30),
    slots=st.integers(1, 5),
    host_states=st.sampled_from([None, 0, 1, 5]),
    host_pages=st.sampled_from([0, 1, 4, 50]),
)
def test_overlapping_chats_get_their_own_text_and_return_all_memory(
    seed, pages, slots, host_states, host_pages
):
    chance, rig, chats = random.Random(seed), Rig(host_states, pages, slots, host_pages=host_pages), {}
    for _ in range(20):
        earlier = chance.choice([None, *chats])
        messages = [*chats[earlier], [99, 98, *earlier.tokens, *earlier.end_token]] if earlier else []
        messages = messages[: chance.randint(0, 4)]
        messages.append([chance.randint(1, 2)] * chance.choice([1, 33, 62, 64, 90]))
        if sum(map(len, messages)) + 2 + 40 <= pages * PAGE:
            chats[rig.submit(messages, chance.randint(1, 40))] = messages
        for _ in range(chance.randint(0, 8)):
            rig.step()
        if chance.random() < 0.2:
            rig.cancel(chance.choice([*chats]))
    for _ in range(2000):
        if rig.scheduler.running or rig.scheduler.waiting:
            rig.step()
    for request in chats:
        expected = alone(request.token_ids[: request.prompt_length], request.max_tokens)
        assert (
            request.tokens
            == expected[: len(request.tokens) if request.finish_reason == "cancelled" else None]
        )
    cache = rig.scheduler.cache
    assert cache.pages.unused == pages
    empty(cache)
    assert sorted(cache.pages.free + cache.pages.free_on_host) == [*range(pages + host_pages)]
    assert sorted(cache.free_slots + cache.free_host_places) == [*range(slots + (host_states or 0))]


SYSTEM, FIRST, SECOND = [1] * 300, [2] * 70, [3] * 70


def test_keys_and_values_are_reused_up_to_the_very_token_that_differs():
    rig = Rig(None)
    assert rig.ask([SYSTEM, FIRST]).num_cached_tokens == 0
    assert rig.ask([SYSTEM, FIRST[:9] + SECOND]).num_cached_tokens == 309
    assert rig.ask([SYSTEM, FIRST]).num_cached_tokens == 371


def test_a_running_request_shares_its_prompt():
    rig = Rig(None, pages=9)  # too few for two copies
    first = rig.submit([SYSTEM, FIRST], 30)
    while not first.tokens:
        rig.step()
    second = rig.submit([SYSTEM, SECOND])
    rig.step()
    assert (second.num_cached_tokens, second.pages[:4]) == (300, first.pages[:4])


@pytest.mark.parametrize(("slots", "host_states"), [(8, 0), (1, 8)])
def test_checkpoints_lie_where_prompts_diverge(slots, host_states):
    rig = Rig(host_states, slots=slots)
    rig.ask([SYSTEM, FIRST, SECOND, FIRST])
    assert rig.ask([SYSTEM, FIRST, SECOND, FIRST]).num_cached_tokens == 510  # a retry
    assert rig.ask([SYSTEM, FIRST, SECOND, SECOND]).num_cached_tokens == 440  # an edited last message
    assert (
        rig.ask([SYSTEM, FIRST, [4] * 70, FIRST, FIRST]).num_cached_tokens == 300
    )  # an older one misses once
    assert rig.ask([SYSTEM, FIRST, [5] * 70]).num_cached_tokens == 370


def test_a_changed_last_line_does_not_cost_a_long_message():
    rig = Rig(4)
    rig.ask([SYSTEM, [2] * 2000])
    assert rig.ask([SYSTEM, [2] * 1990 + [3] * 10]).num_cached_tokens == 2300 - TAIL


@pytest.mark.parametrize("host_states", [None, 0])
def test_a_cancelled_prefill_is_not_lost(host_states):
    rig = Rig(host_states, slots=1)
    request = rig.submit([[1] * 500])
    rig.step(), rig.step()
    rig.cancel(request)
    assert rig.ask([[1] * 500]).num_cached_tokens == 200


def test_a_long_chat_thins_its_checkpoints_and_keeps_the_system_prompt():
    rig, messages = Rig(4), [[1] * 3000]
    for turn in range(30):
        messages.append([10 + turn] * 40)
        assert rig.ask(messages).num_cached_tokens >= (3000 + 40 * turn if turn else 0)
    assert rig.ask([messages[0], FIRST]).num_cached_tokens == 3000


def test_a_side_request_takes_only_the_pages_that_it_needs():
    rig = Rig(None, pages=10)
    rig.ask([[1] * 600])
    rig.ask([[2] * 100])
    assert rig.ask([[1] * 600]).num_cached_tokens == 8 * PAGE


@pytest.mark.parametrize("host_states", [None, 20])
def test_chats_that_each_fill_the_device_take_turns_through_the_host(host_states):
    """Its pages hold three chats once, so none may lie there twice."""
    rig = Rig(host_states, pages=12, slots=1, host_pages=30)
    chats = [[[first] * 500] for first in (1, 2, 3)]
    for turn in range(5):
        for messages in chats:
            before = sum(map(len, messages))
            messages.append([10 + turn] * 40)
            assert rig.ask(messages).num_cached_tokens >= (before if turn else 0)


def test_a_full_host_gives_up_the_end_of_the_oldest_chat():
    rig = Rig(None, pages=10, host_pages=14)
    for first in 1, 2, 3:
        rig.ask([[first] * 600])
    assert rig.ask([[1] * 600]).num_cached_tokens == 4 * PAGE
    assert rig.ask([[3] * 600]).num_cached_tokens == 601


def test_a_long_prompt_sends_pages_to_the_host_a_step_at_a_time():
    rig = Rig(None, pages=50, host_pages=50)
    rig.ask([[1] * 3100])
    rig.submit([[2] * 3100])
    assert max(len(rig.scheduler.schedule().copies_before) for _ in range(31)) == 2


def test_the_oldest_chat_goes_though_two_checkpoints_end_on_its_last_page():
    rig = Rig(20, pages=14, slots=1)
    rig.ask([[1] * 260, [1] * 40])
    rig.ask([[2] * 300]), rig.ask([[3] * 300])
    assert rig.ask([[2] * 300]).num_cached_tokens == 300


@pytest.mark.parametrize(("asked", "most"), [(None, 225), (-1, 675)])
def test_unless_given_a_size_the_host_takes_no_memory_that_a_cpu_has_planned_for(
    tmp_path, monkeypatch, asked, most
):
    plan = new_plan(WeightFile(Converted("llama").write(tmp_path)), REFERENCE)
    set_free_memory(monkeypatch, lambda self: RESERVE + 1000 * plan.stages[0].page_bytes)
    small, large = (
        HostCacheConfig.of(
            plan, Budget(512, pages, 1, 128), EngineConfig(cache_ram=asked, kv_offload=True)
        ).pages
        for pages in (100, 1000)
    )
    assert most * 2 / 3 < small <= most and large == 0


@pytest.mark.parametrize(("name", "sequences"), [("llama", 2), ("qwen35", 4), ("qwen35", 1)])
def test_a_resumed_model_scores_as_a_cold_one(tmp_path, name, sequences):
    """With one slot, every checkpoint goes through the host."""
    engine = new_engine(
        WeightFile(Converted(name).write(tmp_path)), backend_for(), context=512, max_num_seqs=sequences
    )

    def answer(prompt, boundaries):
        request = engine.submit(
            prompt, SamplingParams(temperature=0), max_tokens=3, boundaries=boundaries, logprobs=True
        )
        while engine.busy:
            engine.step()
        return request

    edited = PROMPT[:70] + PROMPT[:MIN_CHECKPOINT_GAP]
    answer(PROMPT, [70])
    answer(PROMPT[::-1], [70])
    warm, cold = answer(edited, [70]), answer(edited, None)
    assert (warm.num_cached_tokens, cold.num_cached_tokens) == (70, 0)
    ours, expected = (torch.tensor([value for _, value in r.logprobs[0].top_logprobs]) for r in (warm, cold))
    torch.testing.assert_close(ours, expected, atol=0.02, rtol=0)
    engine.logits(PROMPT[::-1])
    again = answer(edited, [70])
    assert again.num_cached_tokens >= 70 and again.tokens == warm.tokens


@pytest.mark.parametrize(("name", "cache_type"), [("llama", "q8_0"), ("qwen35", "f16")])
def test_pages_come_back_from_the_host_bit_for_bit(tmp_path, name, cache_type):
    file = WeightFile(Converted(name).write(tmp_path))
    device = backend_for("auto", cache_type_k=cache_type, cache_type_v=cache_type)
    replies = []
    for context, spills in (1024, False), (128, True), (128, False):
        engine = new_engine(file, device, context=context, max_num_seqs=1, kv_offload=spills)
        for prompt in PROMPT, PROMPT[::-1], PROMPT[:70] + PROMPT[:MIN_CHECKPOINT_GAP]:
            reply = engine.submit(
                prompt, SamplingParams(temperature=0), max_tokens=3, boundaries=[70], logprobs=True
            )
            while engine.busy:
                engine.step()
        replies.append(reply)
        occupancy = engine.occupancy()
        assert (occupancy.host_pages_free < occupancy.host_pages) == spills
    assert [reply.num_cached_tokens for reply in replies] == [70, 70, 0]
    assert replies[0].logprobs == replies[1].logprobs


@pytest.mark.parametrize(("spills", "most"), [(False, 1 << 20), (True, 2 << 20)])
def test_the_host_holds_no_more_than_its_bytes(tmp_path, spills, most):
    file = WeightFile(Converted("qwen35").write(tmp_path))
    engine = new_engine(
        file,
        backend_for(),
        context=256 if spills else 2048,
        max_num_seqs=1,
        cache_ram=most >> 20,
        kv_offload=spills,
    )
    for first in range(20):
        engine.submit([first, *PROMPT], SamplingParams(), max_tokens=1, boundaries=[40])
        while engine.busy:
            engine.step()
    pools = engine.runner.workspaces[0]._host_pools
    assert {kind for kind, _ in pools} == ({"state", "page"} if spills else {"state"})
    assert most / 2 < sum(tensor.nbytes for pool in pools.values() for tensor in pool) <= most
