"""How a split shares out its layers and its steps."""

from collections import deque

import pytest

from ringlet.engine import SamplingParams, SamplingRequest
from ringlet.engine.core.scheduler import Scheduler
from ringlet.errors import InputError
from ringlet.llm.split.leader import divide


def test_layers_follow_memory_and_no_rank_goes_without():
    assert divide(64, [24, 24]) == [32, 32]
    assert divide(62, [24, 12]) == [41, 21]
    assert divide(3, [1000, 1, 1]) == [1, 1, 1]
    with pytest.raises(InputError, match="has 2 layers"):
        divide(2, [1, 1, 1])


@pytest.mark.parametrize("sequences", [3, 4, 7])
def test_as_many_requests_as_stages_keep_each_stage_busy(sequences):
    scheduler, flight = Scheduler(pages=64, slots=8, prefill_tokens=128, stages=3), deque()
    requests = [SamplingRequest([1], SamplingParams(), 1000, ()) for _ in range(sequences)]
    scheduler.waiting += requests
    for _ in range(60):
        while len(flight) < 3 and (step := scheduler.schedule(3 - len(flight))):
            assert all(chunk.tokens[0] >= 0 for chunk in step.decodes)  # another process cannot look one up
            flight.append(step)
        assert len(flight) == 3
        for request in flight.popleft().samples:
            request.accept(5)
    assert {len(request.tokens) for request in requests} == {20}
