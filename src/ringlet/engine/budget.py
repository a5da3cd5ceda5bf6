"""What fits a plan's devices: the context, the number of sequences, and the size of a step."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ringlet.engine.drafts.choice import MOST_ROWS
from ringlet.engine.plan import Plan, Stage
from ringlet.engine.windows import count_twins
from ringlet.errors import DeviceError
from ringlet.ops.batch import PAGE, count_pages

MOST_SEQUENCES = 32
STEP_SIZES = 2048, 512, 128  # prompt tokens; only GPUs gain by the first
LEAST_CONTEXT = 512
AMPLE_CONTEXT = 16384  # a step's size gives way until this much fits
RESERVE = 512 << 20  # scratch, repacking, kernels and their recordings
REPACKING = 1.05  # the most that a weight grows on the device


@dataclass(frozen=True)
class Budget:
    """Every stage has the same pages and slots, each for its own layers."""

    context: int  # tokens in one sequence
    pages: int  # that all sequences share
    slots: int
    prefill_tokens: int  # in one step
    twins: int = 0  # pages of the layers with a window; 0 if they have as many as the others

    @property
    def draft_places(self) -> range:
        """Where draws after drafts leave their tokens: behind those of the slots."""
        return range(self.slots, self.slots + MOST_ROWS)


class Usage(NamedTuple):
    """Bytes on one stage's device."""

    weights: int
    keys_and_values: int
    states: int
    activations: int
    scratch: int
    reserve: int = RESERVE

    @classmethod
    def of(cls, stage: Stage, pages: int, slots: int, prefill_tokens: int) -> "Usage":
        twins = min(pages, count_twins(stage.window, slots, prefill_tokens))
        return cls(
            int(stage.weight_bytes * REPACKING),
            pages * stage.page_bytes + twins * stage.twin_bytes,
            (slots + stage.spare_slots) * stage.slot_bytes,
            4 * sum(stage.arena_sizes(slots, prefill_tokens).values()),
            stage.scratch_bytes(slots, prefill_tokens),
        )


def fit(plan: Plan, context: int | None, sequences: int | None, remedies: Sequence[str] = ()) -> Budget:
    """With no `context`, the largest that fits, up to the trained one. A refusal ends with `remedies`."""
    wanted, least = context or plan.trained_context, context or min(plan.trained_context, LEAST_CONTEXT)
    if plan.window and not sequences and all(has_room(s, wanted, MOST_SEQUENCES) for s in plan.stages):
        sequences = MOST_SEQUENCES  # their windows cost no context
    slots = sequences or min(_count_slots(stage, least) for stage in plan.stages)
    for prefill_tokens in STEP_SIZES if all(stage.device.is_gpu for stage in plan.stages) else STEP_SIZES[1:]:
        room = {stage: _count_spare_pages(stage, slots, prefill_tokens) for stage in plan.stages}
        pages = min(room.values())
        if pages * PAGE >= (context or min(wanted, AMPLE_CONTEXT)):
            break
    if pages * PAGE < least:
        tightest = min(room, key=room.__getitem__)
        usage = Usage.of(tightest, count_pages(least), slots, prefill_tokens)
        raise _refusal(plan, tightest, usage, least, _largest_context(plan, least, sequences), remedies)
    context = min(wanted, pages * PAGE)
    # A part-filled page for each further sequence, where there is room.
    pages = min(count_pages(context) + slots - 1, pages)
    twins = count_twins(plan.window, slots, prefill_tokens)
    return Budget(context, pages, slots, prefill_tokens, twins if plan.window and twins < pages else 0)


def has_room(stage: Stage, context: int, sequences: int | None) -> bool:
    slots = sequences or _count_slots(stage, context)
    return _count_spare_pages(stage, slots, STEP_SIZES[-1]) >= count_pages(context)


def summarize(plan: Plan, budget: Budget) -> str:
    def on_device(stage: Stage) -> str:
        usage = Usage.of(stage, budget.pages, budget.slots, budget.prefill_tokens)
        caches = usage.keys_and_values + usage.states
        return (
            f"{stage.name}: {_gb(usage.weights)} weights + {_gb(caches)} caches + "
            f"{_gb(sum(usage) - usage.weights - caches)} working, of {_gb(stage.free_bytes)} GB free."
        )

    of_trained = f" of {plan.trained_context}" * (budget.context < plan.trained_context)
    return " ".join([f"Context {budget.context}{of_trained}.", *map(on_device, plan.stages)])


def _count_slots(stage: Stage, context: int) -> int:
    """Recurrent states and windows may take an eighth of what the weights and this context leave."""
    taken = int(stage.weight_bytes * REPACKING) + RESERVE + count_pages(context) * stage.page_bytes
    each = stage.slot_bytes + count_twins(stage.window, 1, 0) * stage.twin_bytes
    return min(max((stage.free_bytes - taken) // 8 // max(each, 1), 1), MOST_SEQUENCES)


def _count_spare_pages(stage: Stage, slots: int, prefill_tokens: int) -> int:
    """The first pages bring a twin each."""
    spare = stage.free_bytes - sum(Usage.of(stage, 0, slots, prefill_tokens))
    beyond_twins = spare - count_twins(stage.window, slots, prefill_tokens) * stage.twin_bytes
    return max(spare // max(stage.page_bytes + stage.twin_bytes, 1), beyond_twins // max(stage.page_bytes, 1))


def _largest_context(plan: Plan, limit: int, sequences: int | None) -> int:
    """That `fit` accepts. It takes a search, because a smaller context brings more slots."""

    def overflows(context: int) -> bool:
        return not all(has_room(stage, context, sequences) for stage in plan.stages)

    return PAGE * bisect_left(range(PAGE, min(limit, 1 << 40), PAGE), True, key=overflows)


def _refusal(
    plan: Plan, stage: Stage, usage: Usage, context: int, fitting: int, remedies: Sequence[str]
) -> DeviceError:
    settings = stage.device.settings
    own = [f"ask for a context of {fitting} tokens or less (-c)" if fitting else "choose a smaller file"]
    if fitting and not (settings.cache_type_k or settings.cache_type_v):
        own.append("quantize the cache (-ctk q8_0 -ctv q8_0)")
    whose = f" of {len(stage.layers)} layers in {plan.depth}" * (len(plan.stages) > 1)
    rest = sum(usage) - usage.weights - usage.keys_and_values
    return DeviceError(
        f"Too little memory: the weights{whose} take {_gb(usage.weights)} GB, a context of {context} takes "
        f"{_gb(usage.keys_and_values)} and the rest {_gb(rest)}, but the {stage.name} has "
        f"{_gb(stage.free_bytes)} GB free; {', or '.join([*own, *remedies])}."
    )


def _gb(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.2f}"
