"""How much of the prefix cache may be offloaded to the host's memory."""

from typing import NamedTuple, Self

from ringlet import host
from ringlet.backends.base import DeviceInfo
from ringlet.config import EngineConfig
from ringlet.engine.kv_cache.prefix_cache import MAX_PREFIXES
from ringlet.engine.planning.budget import Budget, Usage
from ringlet.engine.planning.plan import Plan

DEFAULT_BYTES = 8 << 30  # unless a quarter of the spare memory is less; also the most that warming up pins
MIN_STATES = 8  # two conversations' checkpoints, without which their pages are of no use
PAGES_AT_ONCE = 16  # in one allocation, because pinning is slow


class HostCacheConfig(NamedTuple):
    states: int | None  # None if the model has no recurrent state
    pinned_states: int
    pages: int

    @classmethod
    def of(cls, plan: Plan, budget: Budget, config: EngineConfig, unloaded_bytes: int = 0) -> Self:
        """Size the host cache. States take half if pages are offloaded too, which an SWA pool prevents."""
        spare = max(_spare_bytes(plan, budget) - unloaded_bytes, 0)
        if config.cache_ram is None:
            nbytes = min(DEFAULT_BYTES, spare // 4)
        else:
            nbytes = config.cache_ram << 20 if config.cache_ram >= 0 else spare * 3 // 4
        return cls.within(plan, budget, nbytes, with_pages=config.kv_offload)

    @classmethod
    def within(cls, plan: Plan, budget: Budget, nbytes: int, *, with_pages: bool) -> Self:
        state, page = (sum(stage.host_bytes(paged=paged) for stage in plan.stages) for paged in (False, True))
        page = page if with_pages and not budget.swa_pages else 0
        for_states = min(max(nbytes // 2, MIN_STATES * state), nbytes) if page else nbytes
        states = state and min(for_states // state, MAX_PREFIXES)
        pages = page and min((nbytes - states * state) // page, MAX_PREFIXES * budget.pages)
        pinned = state and min(states, DEFAULT_BYTES // state)
        return cls(states if state else None, pinned, pages - pages % PAGES_AT_ONCE)


def _spare_bytes(plan: Plan, budget: Budget) -> int:
    """Return the host's free memory, less the CPU stages' caches, which look free until first written."""
    on_host = (stage for stage in plan.stages if _takes_host_memory(stage.backend.info))
    usages = (Usage.of(stage, budget.pages, budget.slots, budget.prefill_tokens) for stage in on_host)
    return host.free_memory() - sum(sum(usage) - usage.weights for usage in usages)


def _takes_host_memory(info: DeviceInfo) -> bool:
    return info.shares_host_memory or info.is_integrated
