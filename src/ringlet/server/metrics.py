"""The Prometheus metrics of `/metrics`, and the log line for each reply."""

from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from ringlet.engine import Occupancy
from ringlet.llm.generation import Generation
from ringlet.llm.pooling import PoolingBatch
from ringlet.server.errors import log

_COUNTERS: dict[str, tuple[str, Callable[[Generation], float]]] = {
    "replies": ("Replies, cancelled ones included", lambda g: 1),
    "prompt_tokens": ("Prompt tokens, cached ones included", lambda g: g.prompt_tokens),
    "cached_tokens": ("Prompt tokens served by the prefix cache", lambda g: g.cached_tokens),
    "generated_tokens": ("Tokens in replies", lambda g: len(g.tokens)),
    "drafted_tokens": ("Draft tokens proposed by speculative decoding", lambda g: g.request.drafted),
    "accepted_tokens": ("Draft tokens accepted", lambda g: g.request.accepted),
    "prefill_seconds": ("Seconds spent in prefill, summed over replies", lambda g: g.prefill_seconds),
    "decode_seconds": ("Seconds spent in decode, summed over replies", lambda g: g.decode_seconds),
}


class Metrics:
    def __init__(self, occupancy: Callable[[], Occupancy], compile_seconds: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._counters = [
            (Counter(f"ringlet_{name}", meaning, registry=registry), measure)
            for name, (meaning, measure) in _COUNTERS.items()
        ]
        self._pooled_texts = Counter("ringlet_pooled_texts", "Texts embedded or reranked", registry=registry)
        self._pooled_tokens = Counter("ringlet_pooled_tokens", "Tokens in those texts", registry=registry)
        gauges: dict[str, Callable[[], float]] = {
            name: partial(lambda field: getattr(occupancy(), field), name) for name in Occupancy._fields
        }
        for name, read in {**gauges, "compile_seconds": compile_seconds}.items():
            gauge = Gauge(f"ringlet_{name}", name.replace("_", " ").capitalize(), registry=registry)
            gauge.set_function(read)

    def record_batch(self, batch: PoolingBatch) -> None:
        self._pooled_texts.inc(len(batch.prompts))
        self._pooled_tokens.inc(batch.tokens)
        log.info("pooled: %d texts, %d tokens", len(batch.prompts), batch.tokens)

    def record(self, generation: Generation) -> None:
        for counter, measure in self._counters:
            counter.inc(max(measure(generation), 0))
        log.info(
            "prompt: %d tokens, %d cached, %.2f s; reply: %d tokens, %.2f s, %s",
            *(generation.prompt_tokens, generation.cached_tokens, generation.prefill_seconds),
            *(len(generation.tokens), generation.decode_seconds, generation.finish_reason or "cancelled"),
        )
