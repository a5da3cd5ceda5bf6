"""Requests into steps: scheduling, caches and sampling, for many sequences at once. Private."""

from ringlet.engine.constraint import Constraint
from ringlet.engine.engine import Engine, Occupancy
from ringlet.engine.request import Request
from ringlet.engine.sampling import Sampling
from ringlet.engine.scores import MOST_ALTERNATIVES, Score

__all__ = ["MOST_ALTERNATIVES", "Constraint", "Engine", "Occupancy", "Request", "Sampling", "Score"]
