"""Guesses at a reply's next tokens, which one pass over the weights then checks together."""

from ringlet.engine.drafts.choice import MOST_ROWS, Drafter, Drafting, kind_of_drafts, step_costs
from ringlet.engine.drafts.lookup import Lookup
from ringlet.engine.drafts.small_model import SmallModel

__all__ = ["MOST_ROWS", "Drafter", "Drafting", "Lookup", "SmallModel", "kind_of_drafts", "step_costs"]
