"""The loop that joins the scheduler to the device."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.engine.constraint import Constraint
from ringlet.engine.drafts.choice import Drafting, can_pay
from ringlet.engine.drafts.small_model import SmallModel
from ringlet.engine.drafts.sources import SOURCES
from ringlet.engine.draws import Draws, Queued
from ringlet.engine.host_room import HostRoom
from ringlet.engine.placement import Placement
from ringlet.engine.request import Request
from ringlet.engine.runner import Runner
from ringlet.engine.sampling import Sampling
from ringlet.engine.scheduler import Scheduler
from ringlet.engine.speculation import Speculation
from ringlet.engine.upstream import Upstream
from ringlet.errors import ContextError, InputError
from ringlet.ops.batch import Bucket, Chunk, count_pages
from ringlet.progress import note, progress
from ringlet.weights import WeightFile

LOGIT_ROWS = 128  # divides every size of step


class Occupancy(NamedTuple):
    requests_running: int
    requests_waiting: int
    pages: int
    pages_in_use: int  # by running requests; cached prefixes give way
    pages_free: int
    host_pages: int
    host_pages_free: int
    slots: int
    slots_free: int
    prefixes: int


class Engine:
    """Not for two threads at once. `drawable` says which ids may be drawn; those past its end never are.

    `step_tokens` caps the prompt tokens in a step, and `cache_bytes` the checkpoints in the host's memory;
    a negative count takes most of what is free. With `spill_pages`, keys and values go there too.
    `draft_file` is a small model with the same vocabulary. `upstream` holds all stages but the last.
    """

    def __init__(
        self,
        file: WeightFile,
        device: Device,
        *,
        context: int | None = None,
        gpu_layers: int | None = None,
        drawable: Sequence[bool] | None = None,
        sequences: int | None = None,
        step_tokens: int | None = None,
        cache_bytes: int | None = None,
        spill_pages: bool = False,
        draft_file: WeightFile | None = None,
        upstream: Upstream | None = None,
    ) -> None:
        self._small, self._upstream = None, upstream
        if draft_file:  # first, so that the budget below counts its memory
            plain = replace(device, settings=replace(device.settings, spec_type="none", n_cpu_moe=0))
            window = min(context or SmallModel.CONTEXT, SmallModel.CONTEXT)
            self._small = Engine(
                draft_file, plain, context=window, drawable=drawable, sequences=3, cache_bytes=0
            )
        if upstream:
            plan, budget = upstream.place(file, device, context, sequences)
        else:
            placement = Placement(file, device, context=context, sequences=sequences, gpu_layers=gpu_layers)
            placement.announce(budget := placement.budget())
            plan = placement.plan
        plan = plan.for_context(budget.context)
        if step_tokens:
            rounded = max(1 << step_tokens.bit_length() - 1, LOGIT_ROWS)
            budget = replace(budget, prefill_tokens=min(budget.prefill_tokens, rounded))
        with plan.device.in_use():
            self.runner = Runner(plan, budget, drawable, stages=plan.stages[-1:] if upstream else ())
        if upstream:
            upstream.wait()
        self.context, self.vocabulary, self._device = budget.context, plan.vocabulary, plan.device
        self.hardware, self.gpu_layers = plan.hardware, plan.gpu_layers
        self._runs_ahead = not upstream and all(stage.device.kernels == "triton" for stage in plan.stages)
        self._host_room = HostRoom.of(plan, budget, cache_bytes, with_pages=spill_pages)
        self._scheduler = Scheduler(
            pages=budget.pages,
            slots=budget.slots,
            prefill_tokens=budget.prefill_tokens,
            host_states=self._host_room.states,
            host_pages=self._host_room.pages,
            window=plan.window,
            twins=budget.twins,
            stages=upstream.size if upstream else 1,
        )
        self._draws, self._speculation = Draws(self.runner, self._scheduler), None
        if plan.drafts:
            source = SOURCES[plan.drafts](self.runner, self._small)
            if source.cost and not can_pay(plan.step_costs, source.cost):
                note(f"Drafts by {plan.drafts} would cost more than they save here; use --spec-type lookup.")
            drafting = Drafting(source, plan.step_costs, device.settings.spec_draft_n_max)
            self._speculation = Speculation(self.runner, self._scheduler, self._draws, drafting)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    @property
    def compile_seconds(self) -> float:
        return self.runner.compile_seconds + (self._small.compile_seconds if self._small else 0)

    def occupancy(self) -> Occupancy:
        scheduler, cache, budget = self._scheduler, self._scheduler.cache, self.runner.budget
        return Occupancy(
            len(scheduler.running), len(scheduler.waiting),
            budget.pages, budget.pages - cache.pages.unused, len(cache.pages.free),
            self._host_room.pages, len(cache.pages.free_on_host),
            budget.slots, len(cache.free_slots), len(cache.prefixes),
        )  # fmt: skip

    def warm_up(self) -> None:
        if self._upstream:
            self._upstream.warm_up(self._host_room.pinned_states)
        with progress("Warming up", 1) as advance:
            self.runner.warm_up(advance, self._host_room.pinned_states)
            if self._speculation:
                self._speculation.warm_up()
        # Some code is loaded or compiled only when it first runs.
        self.submit([0, 0][: self.context - 1], Sampling(), max_tokens=2, scores=True)
        while self.busy:
            self.step()

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        max_tokens: int | None = None,
        end_tokens: Collection[int] = (),
        boundaries: Sequence[int] | None = None,
        constraint: Constraint | None = None,
        scores: bool = False,
        prompt_scores: bool = False,
    ) -> Request:
        """With `boundaries`, the ends of the prompt's messages if it has any, it uses the prefix cache."""
        self._check(prompt, room=self.context - 1)
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens >= 0):
            raise InputError(f"max_tokens cannot be {max_tokens!r}; give a whole number, 0 or more.")
        self._check_ids(sampling.logit_bias)
        room = self.context - len(prompt)
        limit = room if max_tokens is None else min(max_tokens, room)
        if limit > 1 and not self._runs_ahead:  # or its compiling would show between the first two tokens
            self.runner.trunks(Bucket(1, 0))
        request = Request(prompt, sampling, limit, end_tokens, None if prompt_scores else boundaries)
        request.constraint = constraint
        request.scores, request.prompt_scores = [] if scores else None, [] if prompt_scores else None
        if not request.finish_reason:
            self._scheduler.waiting.append(request)
            if constraint or scores or prompt_scores or sampling.logit_bias:
                self._draws.watched.add(request)
        return request

    def step(self) -> list[Request]:
        """Returns the requests that gained a token or finished.

        A GPU gets its next step before the last one's tokens are read, so it never waits for the host.
        A stage on the CPU must have those tokens first, and running ahead would only hold them back.
        """
        try:
            advanced: list[Request] = []
            with self._device.in_use():
                if self._speculation and self._speculation.step(advanced):
                    return advanced
                queued = self._queue_step(advanced)
            if self._runs_ahead:
                queued, self._draws.queued = self._draws.queued, queued
            return advanced + self._draws.collect(queued) if queued else advanced
        except BaseException:
            # A step cut short leaves the caches unknown. Every sequence starts over from its tokens.
            self._draws.queued = None
            self._scheduler.start_over()
            if self._upstream:
                self._upstream.forget()
            raise

    def cancel(self, request: Request) -> None:
        self._draws.cancel(request)

    def logits(self, ids: Sequence[int]) -> Tensor:
        self._check(ids, room=self.context)
        out = torch.empty(len(ids), self.vocabulary, dtype=torch.float32, device="cpu")
        for rows, logits in zip(out.split(LOGIT_ROWS), self.logit_slices(ids), strict=True):
            rows.copy_(logits)
        return out

    def logit_slices(self, ids: Sequence[int], first: int = 0) -> Iterator[Tensor]:
        """The rows of `logits` from `first` on, cut at multiples of LOGIT_ROWS. Take no step meanwhile."""
        assert not self._upstream, "only the engine's steps go through other processes"
        self._check(ids, room=self.context)
        self._scheduler.vacate()
        step = self.runner.budget.prefill_tokens
        for past in range(0, len(ids), step):
            chunk = Chunk(ids[past : past + step], past, range(count_pages(len(ids))), 0, 0)
            with self._device.in_use():
                trunk = self.runner.forward([], [chunk])
            for start in range(0, len(chunk.tokens), LOGIT_ROWS):
                if rows := range(max(start, first - past), min(start + LOGIT_ROWS, len(chunk.tokens))):
                    out = torch.empty(len(rows), self.vocabulary, dtype=torch.float32, device="cpu")
                    with self._device.in_use():
                        self.runner.logits(trunk, rows, out)
                    yield out

    def close(self) -> None:
        for request in [*self._scheduler.running, *self._scheduler.waiting]:
            self.cancel(request)
        self._device.synchronize()  # the last stage ends last
        for holder in "runner", "_draws", "_speculation":
            self.__dict__.pop(holder, None)
        if self._small:
            self._small.close()
        if self._upstream:
            self._upstream.unload()
        torch.cuda.empty_cache()

    def _queue_step(self, advanced: list[Request]) -> Queued | None:
        if self._upstream:
            step, hidden = self._upstream.pull(self._scheduler.schedule)
        else:
            step, hidden = self._scheduler.schedule(), None
        return self._draws.after(step, self.runner.take(step, hidden), advanced) if step else None

    def _check(self, ids: Sequence[int], *, room: int) -> None:
        if not len(ids):
            raise InputError("The prompt is empty; give it at least one token.")
        if len(ids) > room:
            error = ContextError(
                f"The prompt has {len(ids)} tokens, and the context of {self.context} has room for {room}; "
                "shorten it, or ask for a larger context (-c)."
            )
            error.tokens, error.context = len(ids), self.context
            raise error
        self._check_ids(ids)

    def _check_ids(self, ids: Collection[int]) -> None:
        for token in ids:
            if not (isinstance(token, (int, Integral)) and 0 <= token < self.vocabulary):
                raise InputError(f"There is no token {token!r}; ids run from 0 to {self.vocabulary - 1}.")
