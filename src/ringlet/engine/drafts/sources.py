"""The drafters of each kind, and what a token of theirs costs."""

from functools import partial
from typing import TYPE_CHECKING

from ringlet.engine.drafts.choice import Source
from ringlet.engine.drafts.lookup import Lookup
from ringlet.engine.drafts.mtp import Block, Mtp
from ringlet.engine.drafts.small_model import SmallModel
from ringlet.engine.runner import Runner

if TYPE_CHECKING:
    from ringlet.engine.engine import Engine


def _lookup(runner: Runner, small: "Engine | None") -> Source:
    return Source(lambda request: Lookup(request.prompt_length))


def _mtp(runner: Runner, small: "Engine | None") -> Source:
    block, cost = Block(runner), runner.plan.draft_cost
    return Source(partial(Mtp, block, cost), lambda: block.recorded, cost)


def _small_model(runner: Runner, small: "Engine | None") -> Source:
    """A small model is further from its floor, and a recurrent one reads again from its last checkpoint."""
    assert small
    slowness = 4 if any(stage.slot_bytes for stage in small.runner.plan.stages) else 2
    cost = slowness * small.runner.plan.token_bytes / runner.plan.token_bytes
    return Source(partial(SmallModel, small, cost), small.warm_up, cost)


SOURCES = {"lookup": _lookup, "mtp": _mtp, "model": _small_model}
