"""A call's texts on their way through a model that embeds or reranks, and what is made of the results."""

from collections import deque
from collections.abc import Sequence
from numbers import Integral

import numpy as np

from ringlet.engine import Engine, PoolingParams, PoolingRequest
from ringlet.errors import InputError
from ringlet.text.pooling_prompts import PoolingPrompt

MAX_IN_FLIGHT = 48  # of one batch; enough to fill each step, and few enough for other batches to get a turn


class PoolingBatch:
    """Feeds the engine a few prompts at a time. `outputs` has a row for each once it has `finished`."""

    def __init__(self, prompts: Sequence[PoolingPrompt], width: int, lora_scales: tuple[float, ...]) -> None:
        self.prompts, self.outputs = prompts, np.empty((len(prompts), width), np.float32)
        self.aborted = False  # The driver then cancels it before the next step.
        self._unsent, self._lora_scales = deque(range(len(prompts))), lora_scales
        self._in_flight: dict[int, PoolingRequest] = {}

    @property
    def finished(self) -> bool:
        return not (self._unsent or self._in_flight)

    @property
    def tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)

    def update(self, engine: Engine) -> None:
        """Take the results of the last step, and submit as many further prompts."""
        for index in [index for index, request in self._in_flight.items() if request.finish_reason]:
            self.outputs[index] = self._in_flight[index].output
            del self._in_flight[index]
        while self._unsent and len(self._in_flight) < MAX_IN_FLIGHT:
            ids, second_segment = self.prompts[self._unsent[0]]
            params = PoolingParams(second_segment, self._lora_scales)
            self._in_flight[self._unsent[0]] = engine.submit_pooling(ids, params)
            self._unsent.popleft()

    def cancel(self, engine: Engine) -> None:
        for request in self._in_flight.values():
            engine.cancel(request)


def check_dimensions(dimensions: int | None, width: int) -> None:
    if dimensions is not None and not (isinstance(dimensions, Integral) and 0 < dimensions <= width):
        raise InputError(f"dimensions cannot be {dimensions!r}; give a whole number from 1 to {width}.")


def normalized(vectors: np.ndarray, order: float = 2) -> np.ndarray:
    """Scale each row to a norm of 1. A row of zeros stays as it is."""
    norms = np.linalg.norm(vectors.astype(np.float64), order, axis=1, keepdims=True)
    return np.asarray(vectors / np.where(norms > 0, norms, 1), np.float32)


def relevance(logits: np.ndarray, *, probabilities: bool = False) -> list[float]:
    """Return an encoder's one logit as it is, unless asked, and a decoder's two as the chance of "yes"."""
    scores, is_yes_or_no = logits[:, 0].astype(np.float64), logits.shape[1] == 2
    if is_yes_or_no:
        scores -= logits[:, 1]
    return list((np.exp(-np.logaddexp(0, -scores)) if is_yes_or_no or probabilities else scores).tolist())
