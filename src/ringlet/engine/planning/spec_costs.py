"""Whether speculative decoding can pay for a model. Costs are in plain decode steps, and should err high."""

from collections.abc import Sequence
from itertools import accumulate

from ringlet.backends.base import Backend
from ringlet.config import EngineConfig
from ringlet.quant import WeightType

MAX_VERIFY_ROWS = 16  # rows in a step that verifies drafts: each sequence's last token, and its drafts
MIN_SPEEDUP = 1.1  # Nothing is drafted unless it promises this speedup over a plain step.
PRIOR_ACCEPTANCE = 0.8  # a draft model's assumed acceptance rate, until that is measured
EXPERTS_COST = 0.7  # the cost of each row in a mixture of experts, where it reads experts of its own
MTP_SLOWNESS = 1.5  # the time of an MTP block and its head, over that of a step that reads as many bytes


def spec_method(config: EngineConfig, *, has_mtp: bool) -> str | None:
    """Return the key in `spec_decode.methods.METHODS` that the options ask for, or None for no drafts."""
    if config.spec_type == "none" or config.spec_draft_n_max == 0:
        return None
    if config.spec_type in ("lookup", "model"):
        return config.spec_type
    if config.spec_type == "auto" and config.model_draft:
        return "model"
    return "mtp" if has_mtp else "lookup"


def verify_costs(
    backend: Backend, kind: WeightType, block: int = 1, *, has_experts: bool = False
) -> list[float]:
    """Return the cost of verifying 0 to `MAX_VERIFY_ROWS` rows, by weights of this type and rotation."""
    costs = backend.verify_costs(kind, MAX_VERIFY_ROWS, block)
    return [max(cost, has_experts * EXPERTS_COST * rows) for rows, cost in enumerate(costs)]


def can_pay(costs: Sequence[float], proposer_cost: float) -> bool:
    """Tell whether a drafting model would ever be tried. Only then is its acceptance rate measured."""
    tokens = accumulate(PRIOR_ACCEPTANCE**drafts for drafts in range(MAX_VERIFY_ROWS))
    return any(n > MIN_SPEEDUP * (costs[i + 1] + i * proposer_cost) for i, n in enumerate(tokens) if i)
