"""`ModelService`: one served model, with its defaults, its queue limit and its worker thread."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from ringlet.engine import Occupancy
from ringlet.errors import InputError, RingletError
from ringlet.llm.generation import GenerationTask
from ringlet.llm.loaded_model import LoadedModel
from ringlet.llm.options import Options
from ringlet.llm.pooling import PoolingBatch
from ringlet.models import Task
from ringlet.server.dialects.errors import HttpError
from ringlet.server.dialects.request import GenerationRequest, Infill, RawPrompt, ReasoningFormat
from ringlet.server.dialects.response_store import ResponseStore
from ringlet.server.infill import fim_tokens, infill_ids
from ringlet.server.metrics import Metrics
from ringlet.server.pictures import MediaPolicy, with_picture_bytes, without_pictures
from ringlet.server.truncation import truncated
from ringlet.server.worker import EngineWorker, Job
from ringlet.text import ChatOptions, Prompt, TokenLimit, resolve_chat_params
from ringlet.text.chat_params import ChatParams

MAX_REPLIES = 512  # running and waiting
MAX_CHOICES = 128  # replies per request
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_BIASES = 1 << 20  # entries of logit_bias and stop_token_ids, summed over a request's replies


@dataclass(frozen=True)
class ServerConfig:
    alias: str | None = None
    options: Options = field(default_factory=Options)  # defaults, which a request overrides
    chat: ChatOptions = field(default_factory=ChatOptions)
    idle_seconds: float | None = None
    warm_up: bool = True
    ping_seconds: float = 15.0  # interval of a silent stream's keep-alives
    reasoning_format: ReasoningFormat = "auto"
    prefill_assistant: bool = True  # whether a final assistant message may be continued
    constraint: ChatOptions = field(default_factory=ChatOptions)  # for requests with no grammar or schema
    system: str | None = None  # the system message of chats that begin with none
    parse_replies: bool = True  # whether reasoning and tool calls are taken out of a chat's text
    media: MediaPolicy = field(default_factory=MediaPolicy)


class ModelService:
    def __init__(self, model: LoadedModel, config: ServerConfig) -> None:
        self.model, self.config = model, config
        self.name, self.started = config.alias or model.path.stem, int(time.time())
        self._replies = 0
        self.responses = ResponseStore()
        self.is_replica = False  # A replica keeps nothing for later requests, which could reach another.
        self._check_defaults()
        self._warm_up()
        self.slots = self.occupancy().slots
        self.metrics = Metrics(self.occupancy, self._compile_seconds)
        self.worker = EngineWorker(model, config.idle_seconds, self._wake)

    def tasks(self, request: GenerationRequest, limit: TokenLimit | None = None) -> list[GenerationTask]:
        """Render and tokenize a request; call it off the event loop. `limit` defaults to the context."""
        model, config, prompter = self.model, self.config, self.model.prompter
        model.task.require(Task.GENERATE)
        if (replies := request.n * max(len(request.prompts), 1)) > MAX_CHOICES:
            raise InputError(f"A request may ask for {MAX_CHOICES} replies at most; split it.")
        base = model.generation_params(Options(cache_prompt=True), config.options, request.options)
        if len(base.stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in base.stops):
            raise InputError(f"Give at most {MAX_STOPS} stop strings, of {MAX_STOP_LENGTH} characters each.")
        if replies * (len(base.sampling.logit_bias) + len(base.stop_token_ids)) > MAX_BIASES:
            raise InputError(f"A request's replies may bias {MAX_BIASES:,} tokens in all; split it.")
        limit = limit or TokenLimit.of_context(model.context)
        constraint = ChatOptions() if request.is_constrained else config.constraint
        # A prompt that may be cut leaves the reply its limit, or else an eighth of the context.
        room = model.context - max(min(base.max_tokens or model.context, model.context // 8), 1)
        if request.messages is not None:
            prompts = [
                self._chat(request, resolve_chat_params(config.chat, request.chat, constraint), room, limit)
            ]
        else:
            params = resolve_chat_params(request.chat, constraint)
            prompts = [
                prompter.completion(self._encode(each, room, limit), params) for each in request.prompts
            ]
        seed = base.sampling.seed
        samplings = [
            replace(base.sampling, seed=None if seed is None else seed + i) for i in range(request.n)
        ]
        return [
            GenerationTask(
                prompt, replace(base, sampling=sampling), request.logprobs, request.prompt_logprobs
            )
            for prompt in prompts
            for sampling in samplings
        ]

    def _chat(self, request: GenerationRequest, params: ChatParams, room: int, limit: TokenLimit) -> Prompt:
        config, prompter, messages = self.config, self.model.prompter, request.messages or []
        if request.needs_thinking and not prompter.may_think:
            raise InputError(f"{self.name} does not support thinking; leave out think.")
        if config.system and messages and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": config.system}, *messages]
        messages = (
            with_picture_bytes(messages, config.media)
            if self.model.sees_pictures
            else without_pictures(messages)
        )
        prefill = request.continue_final_message and config.prefill_assistant
        build = partial(prompter.chat, params=params, continue_final_message=prefill, limit=limit)
        prompt = truncated(messages, build, room) if request.truncate else build(messages)
        return prompt if config.parse_replies else prompt._replace(parser=None)

    def _encode(self, prompt: RawPrompt, room: int, limit: TokenLimit) -> list[int]:
        """BOS is added only to a prompt that starts with text."""
        tokenizer, ids = self.model.tokenizer, list[int]()
        if isinstance(prompt, Infill):
            return infill_ids(prompt, tokenizer, self._fim_tokens, room, limit)
        for index, piece in enumerate([prompt] if isinstance(prompt, str) else prompt):
            if isinstance(piece, int):
                ids.append(piece)
                continue
            limit.check(max(len(ids), index))
            ids += (
                tokenizer.encode_without_bos(piece, controls=True, limit=limit)
                if index
                else tokenizer.encode(piece, limit)
            )
        return ids

    @cached_property
    def _fim_tokens(self) -> dict[str, int]:
        return fim_tokens(self.model.tokenizer.metadata)

    def check_capacity(self, replies: int = 1) -> None:
        if self._replies + replies > MAX_REPLIES:
            raise HttpError(429, f"The queue of {MAX_REPLIES} replies is full; try again shortly.")

    async def compile_grammars(self, tasks: list[GenerationTask]) -> None:
        """Wait for the tasks' grammars, in the queue but on no thread. Cancelling stops the compilation."""
        self.check_capacity(len(tasks))
        self._replies += len(tasks)
        try:
            for constraint in filter(None, (task.prompt.constraint for task in tasks)):
                await asyncio.wrap_future(constraint.compile())
        finally:
            self._replies -= len(tasks)

    @contextmanager
    def running(self, tasks: list[GenerationTask]) -> Iterator[Job]:
        """Queue tasks from the event loop. On exit, unfinished ones are aborted before the next step."""
        self.check_capacity(len(tasks))
        self._replies += len(tasks)
        self.worker.submit(job := Job(tasks))
        try:
            yield job
        finally:
            job.aborted = True
            self._replies -= len(tasks)
            for generation in job.generations:
                self.metrics.record(generation)

    async def pool(self, batch: PoolingBatch) -> None:
        """Fill a batch's outputs. It takes one place in the queue, and cancelling aborts it."""
        self.check_capacity()
        self._replies += 1
        self.worker.submit(job := Job((), batch=batch))
        try:
            while not (job.error or batch.finished):
                await job.changed.wait()
                job.changed.clear()
        finally:
            job.aborted = True
            self._replies -= 1
        if job.error:
            raise job.error
        self.metrics.record_batch(batch)

    def occupancy(self) -> Occupancy:
        with suppress(InputError):  # asleep
            return self.model.driver.open_engine().occupancy()
        return Occupancy._make([0] * len(Occupancy._fields))

    def _compile_seconds(self) -> float:
        with suppress(InputError):
            return self.model.driver.open_engine().compile_seconds
        return 0.0

    def _check_defaults(self) -> None:
        """Refuse at the start a default that would fail every request."""
        prompt = self.model.prompter.completion([], resolve_chat_params(self.config.constraint))
        if prompt.constraint:
            prompt.constraint.wait()
        self.model.tokenizer.decode(list(self.config.options.get("logit_bias") or ()))

    def _wake(self) -> None:
        self.model.reload()
        self._warm_up()

    def _warm_up(self) -> None:
        if not self.config.warm_up:
            return
        constraint = None
        if self.model.task == Task.GENERATE:  # The grammars' process starts while the engine warms up.
            with suppress(RingletError):  # A request that hits the same error will report it.
                params = resolve_chat_params({"response_format": {"type": "json_object"}})
                constraint = self.model.prompter.chat([{"role": "user", "content": ""}], params).constraint
        self.model.driver.open_engine().warm_up()
        self.model.tokenizer.warm_up()
        if constraint:
            with suppress(RingletError):
                constraint.wait()
