"""Decides what each step holds, and who has which pages and slots. It touches no tensor."""

from collections import deque
from dataclasses import dataclass, field

from ringlet.engine.request import Request
from ringlet.ops.batch import MAX_PREFILLS, Chunk, count_pages
from ringlet.ops.sample import Draw


@dataclass
class Step:
    decodes: list[Chunk] = field(default_factory=list)
    prefills: list[Chunk] = field(default_factory=list)
    draws: dict[Request, Draw] = field(default_factory=dict)  # of chunks that end a sequence


class Scheduler:
    """First come, first served. When pages run out the youngest sequence frees its own and starts over."""

    def __init__(self, *, pages: int, slots: int, prefill_tokens: int) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self._pages, self._slots, self._prefill_tokens = pages, slots, prefill_tokens
        self.start_over()

    def start_over(self) -> None:
        """Forgets all that the device holds or was asked to draw. It trusts no list of what is free."""
        self.free_pages, self.free_slots = list(range(self._pages))[::-1], list(range(self._slots))[::-1]
        self.waiting = deque(r for r in dict.fromkeys([*self.running, *self.waiting]) if not r.finish_reason)
        self.running = []
        for request in self.waiting:
            request.slot, request.pages, request.cached, request.unread = -1, [], 0, 0

    def schedule(self) -> Step | None:
        for request in list(self.running):
            while request in self.running and request.wants_more and not self._reserve(request):
                self._preempt_youngest()
        # The unread token of a preempted request lies in a slot that it no longer has.
        while (
            self.waiting and self.free_slots and not self.waiting[0].unread and self._reserve(self.waiting[0])
        ):
            self.running.append(self.waiting.popleft())
            self.running[-1].slot = self.free_slots.pop()

        step, room = Step(), self._prefill_tokens
        for request in self.running:
            if not request.wants_more:
                continue
            if (missing := request.length - request.cached) == 1:
                step.decodes.append(request.take_chunk(1))
            elif room and len(step.prefills) < MAX_PREFILLS:
                step.prefills.append(request.take_chunk(min(missing, room)))
                room -= min(missing, room)
            if request.cached == request.length:
                step.draws[request] = request.take_draw()
        return step if step.decodes or step.prefills else None

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
            self.free_slots.append(request.slot)
            self.free_pages += reversed(request.pages)
            request.slot, request.pages, request.cached = -1, [], 0
        elif request in self.waiting:
            self.waiting.remove(request)

    def preempt_all(self) -> None:
        while self.running:
            self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        request = self.running[-1]
        self.remove(request)
        self.waiting.appendleft(request)

    def _reserve(self, request: Request) -> bool:
        needed = count_pages(request.length) - len(request.pages)
        if needed > len(self.free_pages):
            return False
        request.pages += [self.free_pages.pop() for _ in range(needed)]
        return True
