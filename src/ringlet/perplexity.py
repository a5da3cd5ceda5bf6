"""Measures how well a model predicts a text, by the method of llama-perplexity. Private.

The text's tokens are cut into whole chunks of one context. Each chunk runs alone, with BOS in place of its
first token if the model wants one. Only its second half is scored, so that every guess has some context.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.base import Backend
from ringlet.config import EngineConfig
from ringlet.engine import Engine, LogitsParams
from ringlet.errors import InputError, ModelError
from ringlet.progress import progress
from ringlet.text import Tokenizer
from ringlet.weights import WeightFile

SLICE_ROWS = 128  # rows of logits measured at a time
STEP_TOKENS = (
    512  # This default is small, because a step's logits all wait in memory until they are measured.
)


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # the standard error over the scored tokens

    @classmethod
    def mean(cls, samples: Tensor) -> "Estimate":
        return cls(float(samples.mean()), float(samples.std() / len(samples) ** 0.5))

    @classmethod
    def perplexity(cls, nll: Tensor) -> "Estimate":
        value = float(nll.mean().exp())
        return cls(value, value * cls.mean(nll).error)


@dataclass(frozen=True)
class Scores:
    hardware: str
    chunks: int
    tokens: int  # the tokens that were scored
    perplexity: Estimate
    against_perplexity: Estimate | None = None
    kl_divergence: Estimate | None = None  # KL(against ‖ model), in nats
    top_token_agreement: Estimate | None = None


def score(
    file: WeightFile,
    text: str,
    backend: Backend,
    config: EngineConfig,
    *,
    max_chunks: int | None = None,
    against: WeightFile | None = None,
) -> Scores:
    """Score a text. `against` keeps the default KV cache types, so it can show what the chosen ones cost."""
    tokenizer, context = Tokenizer(file.metadata), config.context
    assert context
    step_tokens = config.max_prefill_tokens or STEP_TOKENS
    config = replace(config, max_prefill_tokens=step_tokens, spec_type="none")
    chunks = _chunks(tokenizer, text, context)[:max_chunks]
    models = [(file, backend)]
    width = None
    if against:
        width = _shared_width(tokenizer, against)
        models.append((against, backend.configured(replace(config, cache_type_k=None, cache_type_v=None))))
    with ExitStack() as stack:
        engines = [stack.enter_context(closing(Engine(*model, config))) for model in models]
        advance = stack.enter_context(progress(f"Scoring {len(chunks)} x {context} tokens", len(chunks)))
        slices: list[Tensor] = []
        for chunk in chunks:
            slices += _measure(engines, chunk, width)
            advance(1)
    nll, *others = measures = torch.cat(slices, 1).double()
    for (model, _), own in zip(models, measures, strict=False):
        if not own.isfinite().all():
            raise ModelError(f"{model.path} gives logits that are not finite; download or convert it again.")
    perplexities = map(Estimate.perplexity, measures[:2])
    return Scores(engines[0].hardware, len(chunks), len(nll), *perplexities, *map(Estimate.mean, others[1:]))


def _chunks(tokenizer: Tokenizer, text: str, context: int) -> list[list[int]]:
    opening = tokenizer.bos_ids
    ids = opening + tokenizer.encode_without_bos(text, controls=False)
    if len(ids) < context:
        raise InputError(
            f"The text has {len(ids)} tokens, and one chunk takes {context}. "
            "Give a longer text, or a smaller context (-c)."
        )
    starts = range(0, len(ids) - context + 1, context)
    return [opening + ids[start + len(opening) : start + context] for start in starts]


def _shared_width(tokenizer: Tokenizer, against: WeightFile) -> int:
    """Count the ids that both files have. Two files of one model may pad their vocabularies differently."""
    vocabularies = tokenizer.vocabulary, Tokenizer(against.metadata).vocabulary
    if not vocabularies[0].matches(vocabularies[1]):
        raise InputError(f"{against.path} has another vocabulary. Compare two files of the same model.")
    return min(map(len, vocabularies))


def _measure(engines: Sequence[Engine], chunk: list[int], width: int | None) -> Iterator[Tensor]:
    """Yield `[measure, token]`: each engine's -logprob in nats and, for two, their KL and agreement."""
    row = len(chunk) // 2
    for slices in zip(*(_logit_slices(engine, chunk[:-1], row) for engine in engines), strict=True):
        targets = torch.tensor(chunk[row + 1 :][: len(slices[0])])
        row += len(targets)
        logs = [logits.log_softmax(-1) for logits in slices]
        measures = [-log[range(len(targets)), targets] for log in logs]
        if len(logs) == 2:
            ours, theirs = (log[:, :width] for log in logs)
            measures += [(theirs.exp() * (theirs - ours)).sum(-1), ours.argmax(-1) == theirs.argmax(-1)]
        yield torch.stack(measures)


def _logit_slices(engine: Engine, ids: list[int], first: int) -> Iterator[Tensor]:
    """Yield the logits from row `first` on, `SLICE_ROWS` at a time, however the engine divides its steps."""
    rows: deque[np.ndarray] = deque()
    request = engine.submit_logits(ids, LogitsParams(first, rows.extend))
    while rows or not request.finish_reason:
        while len(rows) < SLICE_ROWS and not request.finish_reason:
            engine.step()
        yield torch.from_numpy(np.stack([rows.popleft() for _ in range(min(len(rows), SLICE_ROWS))]))
