"""Requests into steps: scheduling, caches and sampling, for many sequences at once. Private."""

from ringlet.engine.engine import Engine
from ringlet.engine.request import Request
from ringlet.engine.sampling import Sampling

__all__ = ["Engine", "Request", "Sampling"]
