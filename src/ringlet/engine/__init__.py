"""The engine: continuous batching over a paged KV cache. It imports no tensor library. Private."""

from typing import TYPE_CHECKING

from ringlet.engine.core.grammar import Grammar
from ringlet.engine.core.logprobs import MAX_LOGPROBS, Logprob
from ringlet.engine.core.params import LogitsParams, PoolingParams, SamplingParams
from ringlet.engine.core.request import LogitsRequest, PoolingRequest, Request, SamplingRequest
from ringlet.lazy import lazy_exports

if TYPE_CHECKING:
    from ringlet.engine.engine import Engine, Occupancy
else:  # Planning a model's memory needs no scheduler and no worker.
    __getattr__ = lazy_exports(__name__, dict.fromkeys(("Engine", "Occupancy"), "engine"))

__all__ = [
    "MAX_LOGPROBS",
    "Engine",
    "Grammar",
    "LogitsParams",
    "LogitsRequest",
    "Logprob",
    "Occupancy",
    "PoolingParams",
    "PoolingRequest",
    "Request",
    "SamplingParams",
    "SamplingRequest",
]
