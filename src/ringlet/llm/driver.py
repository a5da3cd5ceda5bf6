"""Shares one engine among any number of threads, so that their requests are batched together.

The engine has no thread of its own. A caller that needs more text runs a step, which advances every reply.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from ringlet.engine import Engine, LogitsParams
from ringlet.errors import InputError
from ringlet.llm.exclusive import Exclusive
from ringlet.llm.generation import Generation, GenerationTask
from ringlet.llm.options import GenerationParams, banning
from ringlet.llm.pooling import PoolingBatch
from ringlet.text import Prompt, Vocabulary

T = TypeVar("T")
_CLOSED = "The model is closed. Load it again."


class Driver:
    def __init__(self, engine: Engine, vocabulary: Vocabulary) -> None:
        self._engine: Engine | None = engine
        self._vocabulary = vocabulary
        self._running: list[Generation] = []
        self._batches: list[PoolingBatch] = []
        self._exclusive = Exclusive()

    @contextmanager
    def generating(self, prompts: Sequence[Prompt], params: GenerationParams) -> Iterator[list[Generation]]:
        """Submit a batch. On exit, unfinished generations are aborted before the next step."""
        batch: list[Generation] = []
        for constraint in filter(None, (prompt.constraint for prompt in prompts)):
            constraint.wait()
        try:
            self._locked(lambda: batch.extend(self._submit(GenerationTask(each, params)) for each in prompts))
            yield batch
        finally:
            # The garbage collector may run this in the middle of a step, so it must not take the lock.
            for generation in batch:
                generation.aborted = True

    def submit(self, task: GenerationTask) -> Generation:
        """Submit one task. The caller runs steps with `advance`, and sets `aborted` to cancel."""
        return self._locked(lambda: self._submit(task))

    def advance(self) -> None:
        self._locked(lambda: self._step() if self._running or self._batches else None)

    def save_while_idle(self) -> bool:
        """Write a little of the prefix cache to disk, and return whether more is to be written."""
        return self._locked(lambda: bool(self._engine and self._engine.save_while_idle()))

    def pieces(self, generation: Generation) -> Iterator[str]:
        def step_if_needed() -> None:
            if not generation.finish_reason and sent == len(generation.pieces):
                self._step()

        sent = 0
        while True:
            finished = generation.finish_reason is not None  # read first: another thread may be adding pieces
            if sent < len(generation.pieces):
                yield generation.pieces[sent]
                sent += 1
            elif finished:
                if generation.error:
                    raise generation.error
                return
            else:
                self._locked(step_if_needed)

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """Return a prompt's logits. Its steps also advance the running replies."""
        engine = self.open_engine()
        request = self._locked(lambda: self.open_engine().submit_logits(ids, LogitsParams()))
        try:
            while not request.finish_reason:
                self._locked(self._step)
        finally:
            self._locked(lambda: engine.cancel(request))
        if request.finish_reason != "length":
            raise InputError(_CLOSED)
        return request.logits

    def submit_pooling(self, batch: PoolingBatch) -> None:
        """Submit a batch. The caller runs steps with `advance`, and sets `aborted` to cancel."""

        def submit() -> None:
            self._batches.append(batch)
            batch.update(self.open_engine())

        self._locked(submit)

    def pool(self, batch: PoolingBatch) -> np.ndarray:
        """Return a batch's outputs. Its steps also advance the batches of other threads."""
        try:
            self.submit_pooling(batch)
            while not batch.finished:
                self._locked(self._step)
        finally:
            batch.aborted = True
        return batch.outputs

    def close(self) -> None:
        if not self._is_orphaned():
            self._locked(self._close)

    def reopen(self, engine: Engine) -> None:
        self._engine = engine

    def check_process(self) -> None:
        if self._is_orphaned():
            raise InputError("This process was forked while the model was in use. Load the model in it.")

    def _is_orphaned(self) -> bool:
        return self._exclusive.is_orphaned(self._is_in_use)

    def _is_in_use(self) -> bool:
        return any(not each.aborted for work in (self._running, self._batches) for each in work)

    def _locked(self, action: Callable[[], T]) -> T:
        self.check_process()
        return self._exclusive.run(action)

    def _close(self) -> None:
        engine, self._engine = self._engine, None  # cleared first: `open_engine` takes no lock
        if engine is not None:
            self._running.clear()
            self._batches.clear()
            engine.close()

    def open_engine(self) -> Engine:
        if self._engine is None:
            raise InputError(_CLOSED)
        return self._engine

    def _submit(self, task: GenerationTask) -> Generation:
        prompt, params, ends = (
            task.prompt.ids,
            task.params,
            self._vocabulary.end_tokens | task.prompt.end_tokens,
        )
        matcher = task.prompt.constraint.new_matcher() if task.prompt.constraint else None
        request = self.open_engine().submit(
            prompt,
            banning(params.sampling, task.prompt.end_tokens) if params.ignore_eos else params.sampling,
            # With max_tokens=0 the engine would skip the prefill that prompt logprobs need.
            max_tokens=1 if task.prompt_logprobs and params.max_tokens == 0 else params.max_tokens,
            end_tokens=ends | params.stop_token_ids,
            boundaries=[at + 1 for at, token in enumerate(prompt) if token in ends]
            if params.cache_prompt
            else None,
            grammar=matcher,
            logprobs=task.logprobs,
            prompt_logprobs=task.prompt_logprobs,
            token_bytes=self._token_bytes,
            lora_scales=params.lora_scales,
            media=task.prompt.media,
        )
        text = task.prompt.new_detokenizer(self._vocabulary, params.stops)
        generation = Generation(request, text, params.max_tokens, matcher)
        self._running.append(generation)
        return generation

    def _token_bytes(self, token: int) -> bytes:
        """A prompt of ids may hold one that only pads the embedding."""
        return self._vocabulary.bytes_of(token) if token < len(self._vocabulary) else b""

    def _step(self) -> None:
        """Run one engine step. An error or Ctrl-C reaches only this caller; the other replies resume."""
        engine = self.open_engine()
        self._remove_finished()
        started = time.perf_counter() - engine.compile_seconds
        engine.step()
        seconds = time.perf_counter() - engine.compile_seconds - started
        for generation in self._running:
            generation.update(seconds)
        for batch in self._batches:
            batch.update(engine)
        self._remove_finished()

    def _remove_finished(self) -> None:
        for batch in [batch for batch in self._batches if batch.finished or batch.aborted]:
            batch.cancel(self.open_engine())
            self._batches.remove(batch)
        for generation in list(self._running):
            if generation.finish_reason or generation.aborted:
                self.open_engine().cancel(generation.request)
                self._running.remove(generation)
                if generation.matcher:
                    generation.matcher.close()
