"""Decides what each step holds. It touches no tensor."""

from collections import deque
from dataclasses import dataclass, field

from ringlet.engine.pages import Pages
from ringlet.engine.prefixes import Copy, PrefixCache
from ringlet.engine.request import Request
from ringlet.engine.windows import Windows
from ringlet.ops.batch import MAX_PREFILLS, PAGE, Chunk
from ringlet.ops.sample import Draw


@dataclass
class Step:
    decodes: list[Chunk] = field(default_factory=list)
    prefills: list[Chunk] = field(default_factory=list)
    draws: dict[Request, Draw] = field(default_factory=dict)  # of chunks that end a sequence
    slots: dict[Request, int] = field(default_factory=dict)  # of all running requests, as the step has them
    before: list[Copy] = field(default_factory=list)  # the forward pass
    after: list[Copy] = field(default_factory=list)


class Scheduler:
    """First come, first served. When pages run out the youngest sequence frees its own and waits again.

    `host_states` is how many recurrent states the host may hold, or None if the model has none.
    `host_pages` is how many pages it may.
    With `twins`, layers that see only `window` tokens have a pool of that many pages.
    With `stages` that work at once, the decodes are dealt among as many steps, and wait for their tokens.
    """

    def __init__(
        self,
        *,
        pages: int,
        slots: int,
        prefill_tokens: int,
        host_states: int | None = None,
        host_pages: int = 0,
        window: int = 0,
        twins: int = 0,
        stages: int = 1,
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self._pages, self._slots, self._prefill_tokens = pages, slots, prefill_tokens
        self._host_states, self._window, self._twins = host_states, window, twins
        self._host_pages, self._stages = host_pages, stages
        self.start_over()

    def start_over(self) -> None:
        """Forgets all that the device holds or was asked to draw. It trusts no list of what is free."""
        windows = Windows(self._window, self._twins) if self._twins else None
        self.cache = PrefixCache(
            Pages(self._pages, self._host_pages), self._slots, self._host_states, windows
        )
        self.waiting = deque(r for r in dict.fromkeys([*self.running, *self.waiting]) if not r.finish_reason)
        self.running = []
        self._refused: Request | None = None  # not looked up again until the cache has changed
        for request in self.waiting:
            request.slot, request.pages, request.cached, request.unread = -1, [], 0, 0

    def schedule(self, idle_stages: int = 1) -> Step | None:
        step, room = Step(), self._prefill_tokens
        for request in [r for r in self.running if r.length > (len(r.pages) + r.promised) * PAGE]:
            while (
                request in self.running
                and request.wants_more
                and not self.cache.grow(request, request.length)
            ):
                self._preempt_youngest()
        self._hold_windows()
        while self.waiting and len(self.running) < self._slots and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())

        step.slots = {request: request.slot for request in self.running}
        ready = [r for r in self.running if r.wants_more and not (r.unread and self._stages > 1)]
        share = min(-(-len(ready) // idle_stages), -(-len(self.running) // self._stages))
        for request in ready:
            if (missing := request.length - request.cached) == 1:
                if len(step.decodes) == share:
                    continue
                step.decodes.append(self._take_chunk(request, 1))
            elif room and len(step.prefills) < MAX_PREFILLS:
                count = min(request.stops[-1] - request.cached if request.stops else missing, room)
                step.prefills.append(self._take_chunk(request, count))
                room -= count
                if request.stops[-1:] == [request.cached]:
                    request.stops.pop()
                    self.cache.checkpoint(request, step.after)
                    self._refused = None
            if request.cached == request.length:
                step.draws[request] = request.take_draw()
        if not (step.decodes or step.prefills):
            return None
        step.decodes, step.prefills = self._with_twins(step.decodes), self._with_twins(step.prefills)
        step.before = self.cache.take_copies()
        return step

    def only_decoding(self) -> list[Request]:
        """The running requests, unless any request has more than its last token to read."""
        alone = not self.waiting and all(r.length - r.cached == 1 and r.wants_more for r in self.running)
        return list(self.running) if alone else []

    def with_drafts(self, drafts: dict[Request, list[int]]) -> list[Chunk]:
        """A step for all running requests, whose pages have grown to hold these."""
        self._hold_windows()
        return self._with_twins([request.draft_chunk(tokens) for request, tokens in drafts.items()])

    def remove(self, request: Request) -> None:
        self._refused = None
        if request in self.running:
            self.running.remove(request)
            self.cache.release(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def vacate(self) -> None:
        """Leaves every page and slot free."""
        while self.running:
            self._preempt_youngest()
        self.cache.clear()

    def _take_chunk(self, request: Request, count: int) -> Chunk:
        if request.promised:
            self.cache.grow(request, request.cached + count)
        return request.take_chunk(count)

    def _hold_windows(self) -> None:
        if windows := self.cache.windows:
            for request in self.running:
                windows.hold(request.pages, request.cached)

    def _with_twins(self, chunks: list[Chunk]) -> list[Chunk]:
        return list(map(self.cache.windows.with_twins, chunks)) if self.cache.windows else chunks

    def _preempt_youngest(self) -> None:
        request = self.running[-1]
        self.remove(request)
        self.waiting.appendleft(request)

    def _admit(self, request: Request) -> bool:
        # The unread token of a preempted request lies in a slot that it no longer has.
        if request.unread or request is self._refused:
            return False
        if not self.cache.admit(request):
            self._refused = request
            return False
        if request.reused is None:
            request.reused = request.cached
        return True
