"""A loaded model behind HTTP: its defaults, its queue and its worker."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from ringlet.engine import Occupancy
from ringlet.errors import InputError, RingletError
from ringlet.llm.generation import Task
from ringlet.llm.options import Options
from ringlet.llm.pipeline import Pipeline
from ringlet.server.ask import Ask, ReasoningFormat
from ringlet.server.metrics import Metrics
from ringlet.server.problems import HttpError
from ringlet.server.worker import Job, Worker
from ringlet.text import ChatOptions, Limit, settle_wishes

MOST_REPLIES = 512  # running and waiting
MOST_CHOICES = 128  # of one request
MOST_STOPS, LONGEST_STOP = 64, 1024


@dataclass(frozen=True)
class Config:
    alias: str | None = None
    options: Options = field(default_factory=Options)  # a request's own come first
    chat: ChatOptions = field(default_factory=ChatOptions)
    idle_seconds: float | None = None
    warm_up: bool = True
    ping_seconds: float = 15.0  # a silent stream gets a comment this often
    reasoning_format: ReasoningFormat = "auto"
    prefill_assistant: bool = True  # else a last message of the assistant's is never continued


class Service:
    def __init__(self, pipeline: Pipeline, config: Config) -> None:
        self.pipeline, self.config = pipeline, config
        self.name, self.started = config.alias or pipeline.path.stem, int(time.time())
        self._replies = 0
        self._warm_up()
        self.slots = self.occupancy().slots
        self.metrics = Metrics(self.occupancy, self._compile_seconds)
        self.worker = Worker(pipeline, config.idle_seconds, self._wake)

    def tasks(self, ask: Ask, limit: Limit | None = None) -> list[Task]:
        """Renders and tokenizes, so it is not for the event loop. The default limit is the context's."""
        pipeline, config, prompter = self.pipeline, self.config, self.pipeline.prompter
        if ask.copies * max(len(ask.prompts), 1) > MOST_CHOICES:
            raise InputError(f"A request may ask for {MOST_CHOICES} replies at most; split it.")
        settings = pipeline.settings(Options(cache_prompt=True), config.options, ask.options)
        if len(settings.stops) > MOST_STOPS or any(len(stop) > LONGEST_STOP for stop in settings.stops):
            raise InputError(f"Give at most {MOST_STOPS} stop strings, of {LONGEST_STOP} characters each.")
        limit = limit or Limit.of_context(pipeline.context)
        if ask.messages is not None:
            wishes, continues = (
                settle_wishes(config.chat, ask.chat),
                ask.continues and config.prefill_assistant,
            )
            prompts = [prompter.chat(ask.messages, wishes, continues=continues, limit=limit)]
        else:
            wishes, encode = settle_wishes(ask.chat), pipeline.tokenizer.encode
            prompts = [
                prompter.completion(encode(p, limit) if isinstance(p, str) else p, wishes)
                for p in ask.prompts
            ]
        seed = settings.sampling.seed
        samplings = [
            replace(settings.sampling, seed=None if seed is None else seed + i) for i in range(ask.copies)
        ]
        return [
            Task(prompt, replace(settings, sampling=sampling), ask.scores, ask.prompt_scores)
            for prompt in prompts
            for sampling in samplings
        ]

    def check_room(self, replies: int = 1) -> None:
        if self._replies + replies > MOST_REPLIES:
            raise HttpError(429, f"The queue of {MOST_REPLIES} replies is full; try again shortly.")

    @contextmanager
    def running(self, tasks: list[Task]) -> Iterator[Job]:
        """In the event loop. What is unfinished on leaving is cancelled before the next step."""
        self.check_room(len(tasks))
        self._replies += len(tasks)
        self.worker.submit(job := Job(tasks))
        try:
            yield job
        finally:
            job.abandoned = True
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
                wishes = settle_wishes({"response_format": {"type": "json_object"}})
                self.pipeline.prompter.chat([{"role": "user", "content": ""}], wishes)
