"""The scheduler: continuous batching with chunked prefill. It decides what each step holds."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ringlet.backends.base import SamplingMetadata, ScheduledSeq
from ringlet.backends.base.batch import MAX_PREFILLS
from ringlet.engine.core.request import Request, SamplingRequest
from ringlet.engine.kv_cache.page_pool import PagePool
from ringlet.engine.kv_cache.prefix_cache import Copy, PrefixCache
from ringlet.engine.kv_cache.sliding_window import SlidingWindowPool
from ringlet.graph.ops.state import PAGE


@dataclass
class SchedulerOutput:
    decodes: list[ScheduledSeq] = field(default_factory=list)
    prefills: list[ScheduledSeq] = field(default_factory=list)
    prefill_requests: list[Request] = field(default_factory=list)  # one for each of `prefills`
    samples: dict[SamplingRequest, SamplingMetadata] = field(default_factory=dict)
    copies_before: list[Copy] = field(default_factory=list)  # copies to make before the forward pass
    copies_after: list[Copy] = field(default_factory=list)


class Scheduler:
    """First come, first served. When pages run out, the youngest request is preempted and waits again.

    `host_states` is how many recurrent states the host may hold, or None if the model has none.
    `host_pages` is how many pages of the KV cache it may hold.
    With `swa_pages`, layers with a sliding `window` have a pool of that many pages.
    With pipeline `stages`, the decodes are dealt among as many steps, and each waits for its last token.
    `restore` may fill more of an admitted request's caches, and returns whether it wrote to them.
    `feed` gets a request its pictures' embeddings up to a position, and returns whether they are ready.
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
        swa_pages: int = 0,
        stages: int = 1,
        restore: Callable[["Scheduler", Request], bool] | None = None,
        feed: Callable[[Request, int], bool] | None = None,
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self._pages, self._slots, self._prefill_tokens = pages, slots, prefill_tokens
        self._host_states, self._window, self._swa_pages = host_states, window, swa_pages
        self._host_pages, self._stages, self.restore, self.feed = host_pages, stages, restore, feed
        self.reset()

    def reset(self) -> None:
        """Forget all caches and pending tokens, rebuild the free lists, and requeue unfinished requests."""
        swa = SlidingWindowPool(self._window, self._swa_pages) if self._swa_pages else None
        self.cache = PrefixCache(PagePool(self._pages, self._host_pages), self._slots, self._host_states, swa)
        self.waiting = deque(r for r in dict.fromkeys([*self.running, *self.waiting]) if not r.finish_reason)
        self.running = []
        self._refused: Request | None = None  # This request is not tried again until the cache has changed.
        for request in self.waiting:
            request.slot, request.pages = -1, []
            request.num_computed_tokens = request.num_pending_tokens = 0
            request.held_logits = request.bias = None

    def schedule(self, idle_stages: int = 1) -> SchedulerOutput | None:
        step, room = SchedulerOutput(), self._prefill_tokens
        for request in [r for r in self.running if r.length > (len(r.pages) + r.reserved_pages) * PAGE]:
            while request in self.running and request.wants_more:
                if self.cache.grow(request, request.length):
                    break
                self._preempt_youngest()
        self.hold_windows()
        while self.waiting and len(self.running) < self._slots and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())

        ready = [
            r for r in self._active() if r.wants_more and not (r.num_pending_tokens and self._stages > 1)
        ]
        share = min(-(-len(ready) // idle_stages), -(-len(self.running) // self._stages))
        for request in ready:
            if _decodes(request):
                if len(step.decodes) == share:
                    continue
                step.decodes.append(self._take(request, 1))
            elif room and len(step.prefills) < MAX_PREFILLS:
                room -= self._add_prefill(step, request, room)
            if isinstance(request, SamplingRequest) and request.num_computed_tokens == request.length:
                step.samples[request] = request.schedule_sample()
        if not (step.decodes or step.prefills):
            return None
        step.decodes, step.prefills = self._with_swa_pages(step.decodes), self._with_swa_pages(step.prefills)
        step.copies_before = self.cache.take_copies()
        return step

    def only_decoding(self) -> list[SamplingRequest]:
        """Return the next step's requests, or none if any request has more than its last token to read."""
        active = self._active()
        decoding = [r for r in active if isinstance(r, SamplingRequest) and _decodes(r) and r.wants_more]
        return decoding if not self.waiting and len(decoding) == len(active) else []

    def schedule_drafts(self, drafts: Mapping[SamplingRequest, list[int]]) -> list[ScheduledSeq]:
        """Make a step that verifies all running requests' drafts. Their pages must already have room."""
        self.hold_windows()
        return self._with_swa_pages([request.schedule_drafts(tokens) for request, tokens in drafts.items()])

    def remove(self, request: Request) -> None:
        self._refused = request.held_logits = request.bias = None
        request.embeddings.clear()
        if request in self.running:
            self.running.remove(request)
            self.cache.release(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def _active(self) -> list[Request]:
        """Return the running requests, but for those that sit out until their grammar's mask is ready."""
        return [request for request in self.running if request.held_logits is None]

    def _add_prefill(self, step: SchedulerOutput, request: Request, room: int) -> int:
        """Add a chunk of the prompt, which ends at its next checkpoint at the latest. Return its length."""
        stop = request.checkpoints[-1] if request.checkpoints else request.length
        count = min(stop - request.num_computed_tokens, room)
        if count < request.length and not request.may_be_chunked:
            return 0  # It is the oldest of some later step, which then has room.
        if request.media and self.feed:
            count = (
                request.media.chunk_stop(request.num_computed_tokens + count) - request.num_computed_tokens
            )
            if count <= 0 or not self.feed(request, request.num_computed_tokens + count):
                return 0
        step.prefills.append(self._take(request, count))
        step.prefill_requests.append(request)
        if request.checkpoints[-1:] == [request.num_computed_tokens]:
            request.checkpoints.pop()
            self.cache.checkpoint(request, step.copies_after)
            self._refused = None
        return count

    def _take(self, request: Request, count: int) -> ScheduledSeq:
        if request.reserved_pages:
            self.cache.grow(request, request.num_computed_tokens + count)
        return request.schedule(count)

    def hold_windows(self) -> None:
        if swa := self.cache.swa:
            for request in self.running:
                swa.hold(request.pages, request.num_computed_tokens)

    def _with_swa_pages(self, seqs: list[ScheduledSeq]) -> list[ScheduledSeq]:
        return list(map(self.cache.swa.map_pages, seqs)) if self.cache.swa else seqs

    def _preempt_youngest(self) -> None:
        request = self.running[-1]
        self.remove(request)
        self.waiting.appendleft(request)

    def _admit(self, request: Request) -> bool:
        # The pending token of a preempted request lies in a slot that it no longer has.
        if request.num_pending_tokens or request is self._refused:
            return False
        admitted = self.cache.admit(request)
        if admitted and self.restore and self.restore(self, request):
            self.cache.release(request)  # What was restored becomes a prefix, which others can share too.
            admitted = self.cache.admit(request)
        if not admitted:
            self._refused = request
            return False
        if request.num_cached_tokens is None:
            request.num_cached_tokens = request.num_computed_tokens
        if request.grammar:
            request.grammar.ready(0)  # This starts the first mask, beside the prefill.
        return True


def _decodes(request: Request) -> bool:
    """Tell whether only a sampling request's last token is left. Other rows take the more exact prefill."""
    return isinstance(request, SamplingRequest) and request.length - request.num_computed_tokens == 1
