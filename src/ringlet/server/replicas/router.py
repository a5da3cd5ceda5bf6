"""Prefix-aware routing: the longest fingerprint match wins, then the shortest queue."""

import random
from collections import Counter
from typing import Any

# Its public name, in `ray.serve.llm`, imports packages that only Ray's own LLM server needs.
from ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router import (
    PrefixCacheAffinityRouter,
)
from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import ReplicaID, RunningReplica


class ConversationRouter(PrefixCacheAffinityRouter):
    """Ray's prefix router, with its own count of each replica's unfinished calls.

    Ray's count can keep a call that has ended. The replica then looks busy, and gets no call that would
    correct that.
    """

    def initialize_state(self, *arguments: Any, **named: Any) -> None:
        super().initialize_state(*arguments, **named)
        self._unfinished = Counter[ReplicaID]()

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._unfinished[replica_id] += 1

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        super().on_request_completed(replica_id, internal_request_id)
        self._unfinished -= Counter([replica_id])  # never below zero: a failed send is completed too

    async def choose_replicas(self, *arguments: Any, **named: Any) -> list[list[RunningReplica]]:
        for replica_id in self.curr_replicas:
            self.on_new_queue_len_info(replica_id, self._unfinished[replica_id])
        ranks = await super().choose_replicas(*arguments, **named)
        # Ray breaks ties by order, which under light load would send every new chat to one replica.
        return [random.sample(rank, len(rank)) for rank in ranks]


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
