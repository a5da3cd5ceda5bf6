"""The methods of speculative decoding, and what each one's draft token costs. A new one is an entry here."""

from functools import partial

from ringlet.engine.spec_decode.draft_model import DraftEngine, DraftModelProposer
from ringlet.engine.spec_decode.mtp import MtpBlock, MtpProposer
from ringlet.engine.spec_decode.ngram import NgramProposer
from ringlet.engine.spec_decode.proposer import Method
from ringlet.engine.worker.model_runner import ModelRunner


def _ngram(runner: ModelRunner, draft: DraftEngine | None) -> Method:
    return Method(lambda request: NgramProposer(request.prompt_length))


def _mtp(runner: ModelRunner, draft: DraftEngine | None) -> Method:
    block, cost = MtpBlock(runner), runner.plan.mtp_cost
    return Method(partial(MtpProposer, block, cost), lambda: block.program, cost)


def _draft_model(runner: ModelRunner, draft: DraftEngine | None) -> Method:
    """Cost a draft model by its bytes: doubled for overhead, and again if it must recompute a state."""
    assert draft
    slowness = 4 if any(stage.slot_bytes for stage in draft.runner.plan.stages) else 2
    cost = slowness * draft.runner.plan.token_bytes / runner.plan.token_bytes
    return Method(partial(DraftModelProposer, draft, cost), draft.warm_up, cost)


METHODS = {"lookup": _ngram, "mtp": _mtp, "model": _draft_model}
