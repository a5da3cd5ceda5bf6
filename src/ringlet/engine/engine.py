"""The engine's loop, which joins the scheduler to the model runner."""

from collections.abc import Callable, Collection, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np

from ringlet.backends.base import Backend
from ringlet.config import EngineConfig
from ringlet.engine.core.grammar import Grammar
from ringlet.engine.core.params import LogitsParams, PoolingParams, SamplingParams
from ringlet.engine.core.request import LogitsRequest, PoolingRequest, Request, SamplingRequest
from ringlet.engine.core.scheduler import Scheduler
from ringlet.engine.disk_cache import DiskLoader, DiskSaver, DiskStore
from ringlet.engine.disk_cache.keys import fingerprint
from ringlet.engine.distributed.pipeline_group import PipelineGroup
from ringlet.engine.planning.buckets import round_up
from ringlet.engine.planning.host_cache import HostCacheConfig
from ringlet.engine.planning.placement import Placement
from ringlet.engine.planning.spec_costs import can_pay
from ringlet.engine.sampling import SamplerChain
from ringlet.engine.spec_decode.decoder import SpeculativeDecoder
from ringlet.engine.spec_decode.draft_model import DRAFT_CONTEXT
from ringlet.engine.spec_decode.methods import METHODS
from ringlet.engine.spec_decode.proposer import DraftPlanner
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.engine.worker.output_processor import OutputProcessor, PendingTokens
from ringlet.engine.worker.picture_feeder import PictureFeeder
from ringlet.engine.worker.pooler import Pooler
from ringlet.errors import ContextError, InputError
from ringlet.media.tiles import PromptMedia
from ringlet.models import Task
from ringlet.progress import note, progress
from ringlet.weights import WeightFile


class Occupancy(NamedTuple):
    """The engine's load. The field names are public, as the names of the gauges in `/metrics`."""

    requests_running: int
    requests_waiting: int
    pages: int
    pages_in_use: int  # pages of running requests; cached prefixes give way to them
    pages_free: int
    host_pages: int
    host_pages_free: int
    slots: int
    slots_free: int
    prefixes: int


class Engine:
    """Runs one model on a back end that was opened with the same `config`. It is not thread-safe.

    Only the tokens that `allowed_token_mask` allows are sampled, and none past its end. `draft_file` is a
    small model with the same vocabulary. `pipeline` holds all stages but the last.
    """

    def __init__(
        self,
        file: WeightFile,
        backend: Backend,
        config: EngineConfig,
        *,
        allowed_token_mask: Sequence[bool] | None = None,
        draft_file: WeightFile | None = None,
        pipeline: PipelineGroup | None = None,
    ) -> None:
        self._draft, self._pipeline = None, pipeline
        self._lora_scales = tuple(adapter.scale for adapter in file.adapters)
        store = DiskStore(config.cache_dir, config.cache_disk << 20) if config.cache_dir else None
        if store and pipeline:
            raise InputError("--cache-dir needs all layers in one process; leave out it or --split.")
        if draft_file:  # The draft model loads first, so that the budget below counts its memory.
            context = min(config.context or DRAFT_CONTEXT, DRAFT_CONTEXT)
            small = EngineConfig(context=context, spec_type="none", max_num_seqs=3, cache_ram=0)
            self._draft = Engine(draft_file, backend, small, allowed_token_mask=allowed_token_mask)
        if pipeline:
            plan, budget = pipeline.place(file, backend, config)
        else:
            placement = Placement(file, backend, config)
            placement.announce(budget := placement.budget())
            plan = placement.plan
        if pipeline and plan.pooling:
            raise InputError("A model that embeds or reranks runs in one process; leave out --split.")
        cap = config.max_prefill_tokens
        if cap and not plan.causal and cap < (whole := round_up(budget.context)):
            note(f"An encoder reads a text in one step, so a step takes {whole} tokens and not {cap}.")
            cap = whole
        if cap and cap < (whole := round_up(plan.unchunked_tokens)):
            note(f"This model reads a picture in one step, so a step takes {whole} tokens and not {cap}.")
            cap = whole
        plan, budget = plan.for_context(budget.context), budget.capped(cap)
        with plan.backend.in_use():
            stages = plan.stages[-1:] if pipeline else ()
            self.runner = ModelRunner(plan, budget, allowed_token_mask, stages=stages)
        if pipeline:
            pipeline.wait()
        self.context, self.vocabulary, self._backend = budget.context, plan.vocabulary, plan.backend
        self.hardware, self.gpu_layers = plan.hardware, plan.gpu_layers
        self._runs_ahead = not pipeline and all(stage.backend.info.is_async for stage in plan.stages)
        self._host_cache = HostCacheConfig.of(
            plan, budget, config, self.runner.workspaces[0].weights.bytes_left
        )
        model = fingerprint(self.runner) if store else b""
        self.pictures = PictureFeeder(self.runner) if plan.vision else None
        self._scheduler = Scheduler(
            pages=budget.pages,
            slots=budget.slots,
            prefill_tokens=budget.prefill_tokens,
            host_states=self._host_cache.states,
            host_pages=self._host_cache.pages,
            window=plan.window,
            swa_pages=budget.swa_pages,
            stages=pipeline.size if pipeline else 1,
            restore=DiskLoader(store, model, self.runner) if store else None,
            feed=self.pictures.feed if self.pictures else None,
        )
        self._saver = DiskSaver(store, model, self.runner, self._scheduler) if store else None
        self._outputs, self._speculation = OutputProcessor(self.runner, self._scheduler), None
        self.task, self.output_width = plan.task, plan.head.outputs[0].width
        self._pooler = Pooler(self.runner, self._scheduler)
        if plan.spec_method:
            method = METHODS[plan.spec_method](self.runner, self._draft)
            if method.cost and not can_pay(plan.verify_costs, method.cost):
                note(f"Drafts by {plan.spec_method} cost more than they save here; use --spec-type lookup.")
            planner = DraftPlanner(method, plan.verify_costs, config.spec_draft_n_max)
            self._speculation = SpeculativeDecoder(self.runner, self._scheduler, self._outputs, planner)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    @property
    def compile_seconds(self) -> float:
        return self.runner.compile_seconds + (self._draft.compile_seconds if self._draft else 0)

    def occupancy(self) -> Occupancy:
        scheduler, cache, budget = self._scheduler, self._scheduler.cache, self.runner.budget
        return Occupancy(
            len(scheduler.running), len(scheduler.waiting),
            budget.pages, budget.pages - cache.pages.unused, len(cache.pages.free),
            self._host_cache.pages, len(cache.pages.free_on_host),
            budget.slots, len(cache.free_slots), len(cache.prefixes),
        )  # fmt: skip

    def warm_up(self) -> None:
        if self.task != Task.GENERATE:
            self._pooler.warm_up()
            return self.run_until_done(self.submit_pooling([0], PoolingParams()))
        if self._pipeline:
            self._pipeline.warm_up(self._host_cache.pinned_states)
        with progress("Warming up", 1) as advance, self.runner.warming_up(self._host_cache.pinned_states):
            self.runner.warm_up(advance)
            if self._speculation:
                self._speculation.warm_up()
        # Some code is loaded or compiled only when it first runs.
        prompt = [0, 0][: self.context - 1]
        self.run_until_done(self.submit(prompt, SamplingParams(), max_tokens=2, logprobs=True))

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        *,
        max_tokens: int | None = None,
        end_tokens: Collection[int] = (),
        boundaries: Sequence[int] | None = None,
        grammar: Grammar | None = None,
        logprobs: bool = False,
        prompt_logprobs: bool = False,
        token_bytes: Callable[[int], bytes] = lambda token: b"",
        lora_scales: tuple[float, ...] = (),
        media: PromptMedia | None = None,
    ) -> SamplingRequest:
        """Queue a request for a reply. With `boundaries`, its messages' ends, it uses the prefix cache.

        `token_bytes` gives a token's text to the samplers that read it. `lora_scales` replaces the adapters'.
        `media` has the prompt's pictures.
        """
        self.task.require(Task.GENERATE)
        self._check(prompt, room=self.context - 1)
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens >= 0):
            raise InputError(f"max_tokens cannot be {max_tokens!r}; give a whole number, 0 or more.")
        self._check_ids(params.logit_bias)
        room = self.context - len(prompt)
        limit = room if max_tokens is None else min(max_tokens, room)
        if limit:
            self.runner.prepare_first_reply(len(prompt), decodes=limit > 1)
        request = SamplingRequest(prompt, params, limit, end_tokens, None if prompt_logprobs else boundaries)
        request.grammar, request.lora_scales = grammar, lora_scales or self._lora_scales
        request.media = media
        if not params.runs_on_device:
            request.host_sampler = SamplerChain(params, self.runner.allowed, token_bytes, end_tokens).sample
        request.logprobs, request.prompt_logprobs = [] if logprobs else None, [] if prompt_logprobs else None
        if not request.finish_reason:
            self._scheduler.waiting.append(request)
        return request

    def submit_logits(self, prompt: Sequence[int], params: LogitsParams) -> LogitsRequest:
        """Queue a request for a prompt's logits. It takes its turn among the others, and preempts none."""
        self.task.require(Task.GENERATE)
        self._check(prompt, room=self.context)
        assert 0 <= params.first < len(prompt)
        self._scheduler.waiting.append(request := LogitsRequest(prompt, params, self.vocabulary))
        return request

    def submit_pooling(self, prompt: Sequence[int], params: PoolingParams) -> PoolingRequest:
        """Queue a request for a prompt's embedding, or for a reranker's logits."""
        plan = self.runner.plan
        if not plan.pooling:
            self.task.require(Task.EMBED)
        self._check(prompt, room=self.context)
        request = PoolingRequest(prompt, params, plan.pooling, causal=plan.causal)
        request.lora_scales = params.lora_scales
        self._scheduler.waiting.append(request)
        return request

    def step(self) -> list[Request]:
        """Take one step, and return the requests that gained a token or finished.

        A GPU gets its next step before the last one's tokens are read, so it never waits for the host.
        A stage on the CPU must have those tokens first, and running ahead would only hold them back.
        """
        try:
            advanced: list[Request] = []
            with self._backend.in_use():
                if self._saver:
                    self._saver.advance()
                if self.pictures:
                    self.pictures.start_step()
                self._outputs.sample_held(advanced)
                if self._speculation and self._speculation.step(advanced):
                    return advanced
                pending = self._queue_step(advanced)
            if self._runs_ahead:
                pending, self._outputs.pending = self._outputs.pending, pending
            if pending:
                self._outputs.collect(pending, advanced)
            return advanced
        except BaseException:
            # A step cut short leaves the caches unknown, so every sequence starts over from its tokens.
            self._outputs.pending = None
            self._scheduler.reset()
            if self._pipeline:
                self._pipeline.forget()
            raise

    def save_while_idle(self) -> bool:
        """Write a little of the prefix cache to disk, and return whether more is to be written."""
        with self._backend.in_use():
            return bool(self._saver and self._saver.advance(idle=True))

    def run_until_done(self, request: Request) -> None:
        """Take steps until the request has finished. An error cancels it."""
        try:
            while not request.finish_reason:
                self.step()
        finally:
            self.cancel(request)

    def cancel(self, request: Request) -> None:
        request.finish_reason = request.finish_reason or "cancelled"
        self._scheduler.remove(request)

    def logits(self, prompt: Sequence[int]) -> np.ndarray:
        """Return fp32 `[len(prompt), vocabulary]`, taking as many steps as that needs."""
        self.run_until_done(request := self.submit_logits(prompt, LogitsParams()))
        return request.logits

    def close(self) -> None:
        for request in [*self._scheduler.running, *self._scheduler.waiting]:
            self.cancel(request)
        if self._saver:
            with self._backend.in_use():
                self._saver.close()
        self._saver = self._scheduler.restore = self.pictures = self._scheduler.feed = None
        if hasattr(self, "runner"):
            self.runner.close()
        self._backend.synchronize()  # The last stage finishes last, so this waits for all.
        for holder in "runner", "_outputs", "_pooler", "_speculation":
            self.__dict__.pop(holder, None)
        if self._draft:
            self._draft.close()
        if self._pipeline:
            self._pipeline.unload()
        self._backend.release_memory()

    def _queue_step(self, advanced: list[Request]) -> PendingTokens | None:
        if self._pipeline:
            step, hidden = self._pipeline.pull(self._scheduler.schedule)
        else:
            step, hidden = self._scheduler.schedule(), None
        if step and self.task != Task.GENERATE:
            self._pooler.process(step, self.runner.execute(step, hidden), advanced)
            return None
        return self._outputs.process(step, self.runner.execute(step, hidden), advanced) if step else None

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
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self.vocabulary:
            return  # This is several times as fast as the loop, which names the fault.
        for token in ids:
            if not (isinstance(token, (int, Integral)) and 0 <= token < self.vocabulary):
                raise InputError(f"There is no token {token!r}; ids run from 0 to {self.vocabulary - 1}.")
