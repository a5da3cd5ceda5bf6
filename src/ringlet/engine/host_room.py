"""How much of the prefix cache may lie in the host's memory."""

from typing import NamedTuple

from ringlet.device import CPU
from ringlet.engine.budget import Budget, Usage
from ringlet.engine.plan import Plan
from ringlet.engine.prefixes import MOST_PREFIXES

USUAL_BYTES = 8 << 30  # unless a quarter of the spare memory is less; also the most that warming up pins
LEAST_STATES = 8  # two conversations' checkpoints, without which their pages are of no use
PAGES_AT_ONCE = 16  # in one allocation, for pinning is slow


class HostRoom(NamedTuple):
    states: int | None  # None if the model has none
    pinned_states: int
    pages: int

    @classmethod
    def of(cls, plan: Plan, budget: Budget, nbytes: int | None, *, with_pages: bool) -> "HostRoom":
        """Where both may lie there, states take half. A page would leave its twin behind, so those stay."""
        if nbytes is None:
            nbytes = min(USUAL_BYTES, _spare_bytes(plan, budget) // 4)
        elif nbytes < 0:
            nbytes = _spare_bytes(plan, budget) * 3 // 4
        state, page = (sum(stage.host_bytes(paged=paged) for stage in plan.stages) for paged in (False, True))
        page = page if with_pages and not budget.twins else 0
        for_states = min(max(nbytes // 2, LEAST_STATES * state), nbytes) if page else nbytes
        states = state and min(for_states // state, MOST_PREFIXES)
        pages = page and min((nbytes - states * state) // page, MOST_PREFIXES * budget.pages)
        pinned = state and min(states, USUAL_BYTES // state)
        return cls(states if state else None, pinned, pages - pages % PAGES_AT_ONCE)


def _spare_bytes(plan: Plan, budget: Budget) -> int:
    """A CPU's own caches count as free until they are first written."""
    on_cpu = (stage for stage in plan.stages if not stage.device.is_gpu)
    usages = (Usage.of(stage, budget.pages, budget.slots, budget.prefill_tokens) for stage in on_cpu)
    return max(CPU.free_memory() - sum(sum(usage) - usage.weights for usage in usages), 0)
