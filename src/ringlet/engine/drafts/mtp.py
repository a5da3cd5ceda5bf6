"""Drafts from the file's own block for multi-token prediction (MTP).

Its keys and values are a layer's like any other: every step writes them, so the prefix cache holds them too.
Those of a draft rest on guessed states, and the step that checks it writes them again.
"""

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ringlet.engine.drafts.record import Record
from ringlet.engine.request import Request
from ringlet.engine.runner import Runner
from ringlet.graph.segment import Segment
from ringlet.ops.batch import Batch, Bucket, Chunk, latest_of
from ringlet.ops.sample import Sampler
from ringlet.ops.shift import Shift


class Recorded(NamedTuple):
    segment: Segment  # the block, the head and the draw
    batch: Batch
    sampler: Sampler
    state: Tensor
    next_state: Tensor


class Block:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._workspace = runner, runner.workspaces[-1]
        (self._last_states,) = (
            pools[0] for op, pools in self._workspace.caches.items() if isinstance(op, Shift)
        )

    @cached_property
    def recorded(self) -> Recorded:
        stage = self._workspace.stage
        assert stage.draft
        # As an output, the state shares no memory with the next one.
        graph = stage.draft.giving(stage.draft.inputs + stage.draft.outputs)
        with self._runner.compiling(stage.device):
            context, bound = self._workspace.bind(graph, Bucket(1, 0), arena=stage.trunk)
            state, next_state, logits = bound.outputs
            sampler = self._runner.sampler(context, logits)
            segment = Segment(bound.launches + sampler.bind(), stage.device)
            return Recorded(segment, context.batch, sampler, state, next_state)

    def draft(self, request: Request, count: int) -> list[int]:
        """Each draft stays on the device for the next. The host waits once."""
        segment, batch, sampler, state, next_state = self.recorded
        places, drafts = self._runner.budget.draft_places[:count], list[int]()
        for place in places:
            state.copy_(next_state if drafts else self._last_states[request.slot])
            token, past = drafts[-1:] or request.known[-1:], request.cached + len(drafts)
            batch.load([Chunk(token, past, request.pages, request.slot, request.slot)], [])
            sampler.load([request.draw_after(drafts, place)])
            segment.run()
            drafts.append(latest_of(place))
        return batch.latest[places.start : places.stop].tolist()


class Mtp:
    """It draws with the request's own random numbers, so it agrees more often than chance would have it."""

    most_sequences = 4

    def __init__(self, block: Block, cost: float, request: Request) -> None:
        self._block, self.cost, self._record = block, cost, Record()
        self._request = weakref.proxy(request)  # whose life is the drafter's

    def odds(self, known: Sequence[int], count: int) -> list[float]:
        return [self._record.odds(known)] * count

    def propose(self, known: Sequence[int], count: int) -> list[int]:
        self._record.proposed = drafts = self._block.draft(self._request, count)
        return drafts
