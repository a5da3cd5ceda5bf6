"""A loaded model behind HTTP: its defaults, its queue and its worker."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from ringlet.engine import Occupancy
from ringlet.errors import InputError, RingletError
from ringlet.llm.generation import GenerationTask
from ringlet.llm.options import Options
from ringlet.llm.pipeline import Pipeline
from ringlet.server.dialects.errors import HttpError
from ringlet.server.dialects.request import GenerationRequest, ReasoningFormat
from ringlet.server.metrics import Metrics
from ringlet.server.worker import EngineWorker, Job
from ringlet.text import ChatOptions, TokenLimit, resolve_chat_params

MAX_REPLIES = 512  # running and waiting
MAX_CHOICES = 128  # of one request
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024


@dataclass(frozen=True)
class ServerConfig:
    alias: str | None = None
    options: Options = field(default_factory=Options)  # a request's own come first
    chat: ChatOptions = field(default_factory=ChatOptions)
    idle_seconds: float | None = None
    warm_up: bool = True
    ping_seconds: float = 15.0  # a silent stream gets a comment this often
    reasoning_format: ReasoningFormat = "auto"
    prefill_assistant: bool = True  # else a last message of the assistant's is never continued


class ModelService:
    def __init__(self, pipeline: Pipeline, config: ServerConfig) -> None:
        self.pipeline, self.config = pipeline, config
        self.name, self.started = config.alias or pipeline.path.stem, int(time.time())
        self._replies = 0
        self._warm_up()
        self.slots = self.occupancy().slots
        self.metrics = Metrics(self.occupancy, self._compile_seconds)
        self.worker = EngineWorker(pipeline, config.idle_seconds, self._wake)

    def tasks(self, request: GenerationRequest, limit: TokenLimit | None = None) -> list[GenerationTask]:
        """Renders and tokenizes, so it is not for the event loop. The default limit is the context's."""
        pipeline, config, prompter = self.pipeline, self.config, self.pipeline.prompter
        if request.n * max(len(request.prompts), 1) > MAX_CHOICES:
            raise InputError(f"A request may ask for {MAX_CHOICES} replies at most; split it.")
        settings = pipeline.settings(Options(cache_prompt=True), config.options, request.options)
        if len(settings.stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in settings.stops):
            raise InputError(f"Give at most {MAX_STOPS} stop strings, of {MAX_STOP_LENGTH} characters each.")
        limit = limit or TokenLimit.of_context(pipeline.context)
        if request.messages is not None:
            params, continue_final_message = (
                resolve_chat_params(config.chat, request.chat),
                request.continue_final_message and config.prefill_assistant,
            )
            prompts = [
                prompter.chat(
                    request.messages, params, continue_final_message=continue_final_message, limit=limit
                )
            ]
        else:
            params, encode = resolve_chat_params(request.chat), pipeline.tokenizer.encode
            prompts = [
                prompter.completion(encode(p, limit) if isinstance(p, str) else p, params)
                for p in request.prompts
            ]
        seed = settings.sampling.seed
        samplings = [
            replace(settings.sampling, seed=None if seed is None else seed + i) for i in range(request.n)
        ]
        return [
            GenerationTask(
                prompt, replace(settings, sampling=sampling), request.logprobs, request.prompt_logprobs
            )
            for prompt in prompts
            for sampling in samplings
        ]

    def check_capacity(self, replies: int = 1) -> None:
        if self._replies + replies > MAX_REPLIES:
            raise HttpError(429, f"The queue of {MAX_REPLIES} replies is full; try again shortly.")

    @contextmanager
    def running(self, tasks: list[GenerationTask]) -> Iterator[Job]:
        """In the event loop. What is unfinished on leaving is cancelled before the next step."""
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

    def occupancy(self) -> Occupancy:
        with suppress(InputError):  # asleep
            return self.pipeline.driver.open_engine().occupancy()
        return Occupancy._make([0] * len(Occupancy._fields))

    def _compile_seconds(self) -> float:
        with suppress(InputError):
            return self.pipeline.driver.open_engine().compile_seconds
        return 0.0

    def _wake(self) -> None:
        self.pipeline.reload()
        self._warm_up()

    def _warm_up(self) -> None:
        if self.config.warm_up:
            self.pipeline.driver.open_engine().warm_up()
            with suppress(RingletError):  # a request that needs what failed will be told
                params = resolve_chat_params({"response_format": {"type": "json_object"}})
                self.pipeline.prompter.chat([{"role": "user", "content": ""}], params)
