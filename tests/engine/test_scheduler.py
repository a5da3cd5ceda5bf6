"""The scheduler against a pretend device."""

from hypothesis import given
from hypothesis import strategies as st

from ringlet.backends.base.batch import MAX_PREFILLS
from ringlet.engine import SamplingParams, SamplingRequest
from ringlet.engine.core.scheduler import Scheduler
from tests.support.pretend import END, PretendDevice, alone


@given(
    jobs=st.lists(
        st.tuples(st.integers(1, 130), st.integers(1, 60), st.integers(0, 20)), min_size=1, max_size=20
    ),
    pages=st.integers(3, 30),
    slots=st.integers(1, 20),
    prefill_tokens=st.sampled_from([16, 100, 2048]),
)
def test_each_request_gets_its_own_text_and_returns_all_memory(jobs, pages, slots, prefill_tokens):
    scheduler, device = Scheduler(pages=pages, slots=slots, prefill_tokens=prefill_tokens), PretendDevice()
    prompts = [[i + 1] * length for i, (length, _, _) in enumerate(jobs)]
    requests = [
        SamplingRequest(prompt, SamplingParams(), job[1], {END})
        for prompt, job in zip(prompts, jobs, strict=True)
    ]
    unread = {}
    for time in range(10_000):
        scheduler.waiting += [request for request, job in zip(requests, jobs, strict=True) if job[2] == time]
        if step := scheduler.schedule():
            assert len(step.prefills) <= MAX_PREFILLS
            assert sum(len(chunk.tokens) for chunk in step.prefills) <= prefill_tokens
        drawn, unread = unread, device.run(step) if step else {}  # read one step late, as on a GPU
        for request, token in drawn.items():
            if not request.finish_reason:
                request.accept(token)
            if request.finish_reason:
                scheduler.remove(request)
        if all(request.finish_reason for request in requests):
            break
    assert [r.tokens for r in requests] == [alone(p, job[1]) for p, job in zip(prompts, jobs, strict=True)]
    assert sorted(scheduler.cache.pages.free) == [*range(pages)]
    assert sorted(scheduler.cache.free_slots) == [*range(slots)]


def test_a_long_prompt_does_not_hold_up_a_decode():
    scheduler = Scheduler(pages=9, slots=2, prefill_tokens=100)
    short, long = (
        SamplingRequest([1, 2], SamplingParams(), 5, ()),
        SamplingRequest([3] * 300, SamplingParams(), 5, ()),
    )
    scheduler.waiting += [short, long]
    scheduler.schedule()
    step = scheduler.schedule()
    assert [(chunk.num_computed_tokens, len(chunk.tokens)) for chunk in step.decodes + step.prefills] == [
        (2, 1),
        (98, 100),
    ]
    assert list(step.samples) == [short]


def test_penalties_look_back_over_prompt_reply_and_the_unread_token():
    request = SamplingRequest([5, 6, 7], SamplingParams(repeat_penalty=1.1, repeat_last_n=3), 9, ())
    request.slot = 2
    assert request.schedule_sample().history == [5, 6, 7]
    assert request.schedule_sample().history == [6, 7, -3]
