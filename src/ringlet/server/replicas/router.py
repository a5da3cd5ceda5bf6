"""Ray's prefix router, set up for fingerprints: the longest match wins, then the shortest queue."""

import random
from typing import Any

# Its public name, in `ray.serve.llm`, imports packages that only Ray's own LLM server needs.
from ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router import (
    PrefixCacheAffinityRouter,
)
from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import RunningReplica


class ConversationRouter(PrefixCacheAffinityRouter):
    async def choose_replicas(self, *arguments: Any, **named: Any) -> list[list[RunningReplica]]:
        """Of equal queues Ray takes the first, which would home every chat of a quiet hour on one replica."""
        return [random.sample(rank, len(rank)) for rank in await super().choose_replicas(*arguments, **named)]


def routing() -> RequestRouterConfig:
    return RequestRouterConfig(
        request_router_class=ConversationRouter,  # type: ignore[arg-type]
        request_router_kwargs={
            "match_rate_threshold": 0,  # below it Ray picks the replica with the least history, however busy
            "imbalanced_threshold": 32,  # queues that differ by more than a full batch outweigh any match
            "do_eviction": True,
            "eviction_threshold_chars": 20_000,  # messages, for each replica
            "eviction_target_chars": 18_000,
        },
    )
