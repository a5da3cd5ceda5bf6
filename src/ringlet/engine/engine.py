"""The loop that joins the scheduler to the device."""

from collections.abc import Callable, Collection, Iterator, Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.engine.placement import Placement
from ringlet.engine.request import Request
from ringlet.engine.runner import Runner
from ringlet.engine.sampling import Sampling
from ringlet.engine.scheduler import Scheduler
from ringlet.errors import InputError
from ringlet.ops.batch import Chunk, count_pages
from ringlet.weights import WeightFile

LOGIT_ROWS = 128  # divides every size of step


class Queued(NamedTuple):
    requests: list[Request]
    read: Callable[[], list[int]]


class Engine:
    """Not for two threads at once. `drawable` says which ids may be drawn; those past its end never are."""

    def __init__(
        self,
        file: WeightFile,
        device: Device,
        *,
        context: int | None = None,
        gpu_layers: int | None = None,
        drawable: Sequence[bool] | None = None,
    ) -> None:
        placement = Placement(file, device, context=context, gpu_layers=gpu_layers)
        plan, budget = placement.plan, placement.budget()
        placement.announce(budget)
        with plan.device.in_use():
            self.runner = Runner(plan, budget, drawable)
        self.context, self.vocabulary, self._device = budget.context, plan.vocabulary, plan.device
        self.hardware, self.gpu_layers = plan.hardware, plan.gpu_layers
        self._runs_ahead = all(stage.device.kernels == "triton" for stage in plan.stages)
        self._scheduler = Scheduler(
            pages=budget.pages, slots=budget.slots, prefill_tokens=budget.prefill_tokens
        )
        self._queued: Queued | None = None

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    @property
    def compile_seconds(self) -> float:
        return self.runner.compile_seconds

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        max_tokens: int | None = None,
        end_tokens: Collection[int] = (),
    ) -> Request:
        self._check(prompt, room=self.context - 1)
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens >= 0):
            raise InputError(f"max_tokens cannot be {max_tokens!r}; give a whole number, 0 or more.")
        room = self.context - len(prompt)
        request = Request(prompt, sampling, room if max_tokens is None else min(max_tokens, room), end_tokens)
        if not request.finish_reason:
            self._scheduler.waiting.append(request)
        return request

    def step(self) -> list[Request]:
        """Returns the requests that gained a token or finished.

        A GPU gets its next step before the last one's tokens are read, so it never waits for the host.
        A stage on the CPU must have those tokens first, and running ahead would only hold them back.
        """
        try:
            with self._device.in_use():
                queued = self._queue_step()
            if self._runs_ahead:
                queued, self._queued = self._queued, queued
            return self._collect(queued) if queued else []
        except BaseException:
            # A step cut short leaves the caches unknown. Every sequence starts over from its tokens.
            self._queued = None
            self._scheduler.start_over()
            raise

    def cancel(self, request: Request) -> None:
        request.finish_reason = request.finish_reason or "cancelled"
        self._scheduler.remove(request)

    def logits(self, ids: Sequence[int]) -> Tensor:
        self._check(ids, room=self.context)
        out = torch.empty(len(ids), self.vocabulary)
        for rows, logits in zip(out.split(LOGIT_ROWS), self.logit_slices(ids), strict=True):
            rows.copy_(logits)
        return out

    def logit_slices(self, ids: Sequence[int], first: int = 0) -> Iterator[Tensor]:
        """The rows of `logits` from `first` on, cut at multiples of LOGIT_ROWS. Take no step meanwhile."""
        self._check(ids, room=self.context)
        self._scheduler.preempt_all()
        step = self.runner.budget.prefill_tokens
        for past in range(0, len(ids), step):
            chunk = Chunk(ids[past : past + step], past, range(count_pages(len(ids))), 0, 0)
            with self._device.in_use():
                trunk = self.runner.forward([], [chunk])
            for start in range(0, len(chunk.tokens), LOGIT_ROWS):
                if rows := range(max(start, first - past), min(start + LOGIT_ROWS, len(chunk.tokens))):
                    out = torch.empty(len(rows), self.vocabulary)
                    with self._device.in_use():
                        self.runner.logits(trunk, rows, out)
                    yield out

    def close(self) -> None:
        for request in [*self._scheduler.running, *self._scheduler.waiting]:
            self.cancel(request)
        self._device.synchronize()  # the last stage ends last
        self.__dict__.pop("runner", None)
        torch.cuda.empty_cache()

    def _queue_step(self) -> Queued | None:
        if not (step := self._scheduler.schedule()):
            return None
        trunk = self.runner.forward(step.decodes, step.prefills)
        return (
            Queued(list(step.draws), self.runner.draw(trunk, list(step.draws.values())))
            if step.draws
            else None
        )

    def _collect(self, queued: Queued) -> list[Request]:
        advanced = []
        for request, token in zip(queued.requests, queued.read(), strict=True):
            if not request.finish_reason:
                request.accept(token)
                advanced.append(request)
                if request.finish_reason:
                    self._scheduler.remove(request)
        return advanced

    def _check(self, ids: Sequence[int], *, room: int) -> None:
        if not len(ids):
            raise InputError("The prompt is empty; give it at least one token.")
        if len(ids) > room:
            raise InputError(
                f"The prompt has {len(ids)} tokens, and the context of {self.context} has room for {room}; "
                "shorten it, or ask for a larger context (-c)."
            )
        for token in ids:
            if not (isinstance(token, Integral) and 0 <= token < self.vocabulary):
                raise InputError(f"There is no token {token!r}; ids run from 0 to {self.vocabulary - 1}.")
