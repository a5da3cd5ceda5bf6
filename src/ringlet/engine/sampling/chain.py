"""One reply's samplers, in the order that its request gives."""

from collections.abc import Callable, Collection, Sequence
from random import Random

import numpy as np

from ringlet.engine.core.params import MAX_BIAS, SamplingParams
from ringlet.engine.sampling.candidates import Candidates
from ringlet.engine.sampling.dry import Dry
from ringlet.engine.sampling.mirostat import Mirostat
from ringlet.engine.sampling.samplers import SAMPLERS, Step


class SamplerChain:
    def __init__(
        self,
        params: SamplingParams,
        allowed: np.ndarray,
        token_bytes: Callable[[int], bytes],
        end_tokens: Collection[int],
    ) -> None:
        """`allowed` is a mask of the tokens that may be sampled at all."""
        self._params, self._allowed = params, allowed
        self._token_bytes, self._end_tokens = token_bytes, end_tokens
        self._samplers = [(SAMPLERS | {"dry": Dry()})[name] for name in params.active_samplers()]
        self._mirostat = Mirostat(len(allowed)) if params.mirostat else None

    def sample(self, logits: np.ndarray, history: Sequence[int], random: Random) -> int:
        """Choose the token after `history`. The logits already have their biases and masks."""
        logits, uniform = np.where(self._allowed, logits, -np.inf), random.random()
        if not np.isfinite(top := np.fmax.reduce(logits)):
            return int(logits.argmax())
        # A ban is a finite bias, which would swamp top-n-sigma's deviation.
        ids = np.flatnonzero(logits >= top - MAX_BIAS / 2)
        candidates = Candidates(ids, logits[ids])
        ends = np.fromiter(self._end_tokens, np.int64)
        step = Step(self._params, history, random, self._token_bytes, ends[candidates.find(ends)[0]].tolist())
        if self._mirostat:
            return self._mirostat.draw(candidates, step, uniform)
        for sampler in self._samplers:
            candidates = sampler(candidates, step)
        return int(candidates.ids[candidates.draw(uniform)])
