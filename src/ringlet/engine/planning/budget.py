"""The memory budget: the context, the number of sequences and the size of step that fit a plan's devices."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ringlet.engine.kv_cache.sliding_window import count_swa_pages
from ringlet.engine.planning.buckets import bucket_for, round_up
from ringlet.engine.planning.plan import Plan, Stage
from ringlet.engine.planning.spec_costs import MAX_VERIFY_ROWS
from ringlet.errors import DeviceMemoryError
from ringlet.graph.ops.state import PAGE, count_pages

MAX_NUM_SEQS = 32
MIN_STEP_TOKENS = 128  # prompt tokens in a step; it divides every back end's `prefill_sizes`
MIN_CONTEXT = 512
AMPLE_CONTEXT = 16384  # A step is made smaller until this much context fits.
RESERVE = 512 << 20  # bytes for scratch, repacking, kernels and CUDA graphs
REPACKING = 1.05  # the most that a weight grows on the device


@dataclass(frozen=True)
class Budget:
    """A division of the memory. Every stage has the same pages and slots, each for its own layers."""

    context: int  # tokens in one sequence
    pages: int  # KV cache pages, which all sequences share
    slots: int
    prefill_tokens: int  # prompt tokens in one step
    swa_pages: int = 0  # pages of the sliding-window layers; 0 if they have as many as the others

    @property
    def draft_slots(self) -> range:
        """The entries of `Batch.latest`, after the sequences' own, for the tokens sampled after drafts."""
        return range(self.slots, self.slots + MAX_VERIFY_ROWS)

    def capped(self, prefill_tokens: int | None) -> "Budget":
        """Limit a step's prompt tokens, rounding the limit down to a power of two."""
        if not prefill_tokens:
            return self
        rounded = max(1 << prefill_tokens.bit_length() - 1, MIN_STEP_TOKENS)
        return replace(self, prefill_tokens=min(self.prefill_tokens, rounded))


class Usage(NamedTuple):
    """The bytes that one stage takes on its device."""

    weights: int
    kv_cache: int
    states: int
    activations: int
    scratch: int
    vision: int
    reserve: int = RESERVE

    @classmethod
    def of(cls, stage: Stage, pages: int, slots: int, prefill_tokens: int) -> "Usage":
        swa_pages = min(pages, count_swa_pages(stage.window, slots, prefill_tokens))
        return cls(
            int(stage.weight_bytes * REPACKING),
            pages * stage.page_bytes + swa_pages * stage.swa_page_bytes,
            (slots + stage.spare_slots) * stage.slot_bytes,
            4 * sum(stage.arena_sizes(slots, prefill_tokens).values()),
            stage.scratch_bytes(slots, prefill_tokens) + stage.staging_bytes,
            _vision_bytes(stage),
        )


def fit(plan: Plan, context: int | None, sequences: int | None, remedies: Sequence[str] = ()) -> Budget:
    """Budget for `context`, or the largest that fits up to the trained one. A refusal lists `remedies`."""
    sizes = plan.prefill_sizes
    if not plan.causal:  # An encoder reads a text in one step, and has only its trained positions.
        context = min(context or plan.trained_context, plan.trained_context)
        sizes = tuple(max(size, bucket_for(0, context).prefill) for size in sizes)
    sizes = tuple(max(size, round_up(plan.unchunked_tokens)) for size in sizes)
    wanted, least = context or plan.trained_context, context or min(plan.trained_context, MIN_CONTEXT)
    if plan.window and not sequences and all(has_room(s, wanted, MAX_NUM_SEQS) for s in plan.stages):
        sequences = MAX_NUM_SEQS  # The sequences' sliding windows then cost no context.
    slots = sequences or min(_count_slots(stage, least) for stage in plan.stages)
    for prefill_tokens in sizes:
        room = {stage: _count_spare_pages(stage, slots, prefill_tokens) for stage in plan.stages}
        pages = min(room.values())
        if pages * PAGE >= (context or min(wanted, AMPLE_CONTEXT)):
            break
    if pages * PAGE < least:
        tightest = min(room, key=room.__getitem__)
        usage = Usage.of(tightest, count_pages(least), slots, prefill_tokens)
        raise _refusal(plan, tightest, usage, least, _largest_context(plan, least, sequences), remedies)
    context = min(wanted, pages * PAGE)
    # Where there is room, each further sequence gets a part-filled page.
    pages = min(count_pages(context if plan.causal else prefill_tokens) + slots - 1, pages)
    swa_pages = count_swa_pages(plan.window, slots, prefill_tokens)
    has_swa_pool = plan.window and swa_pages < pages
    return Budget(context, pages, slots, prefill_tokens, swa_pages if has_swa_pool else 0)


def has_room(
    stage: Stage, context: int, sequences: int | None, prefill_tokens: int = MIN_STEP_TOKENS
) -> bool:
    slots = sequences or _count_slots(stage, context)
    return _count_spare_pages(stage, slots, prefill_tokens) >= count_pages(context)


def summarize(plan: Plan, budget: Budget) -> str:
    def on_device(stage: Stage) -> str:
        usage = Usage.of(stage, budget.pages, budget.slots, budget.prefill_tokens)
        caches, vision = (
            usage.kv_cache + usage.states,
            f"{_gb(usage.vision)} for pictures + " * bool(usage.vision),
        )
        working = sum(usage) - usage.weights - caches - usage.vision
        return (
            f"{stage.name}: {_gb(usage.weights)} weights + {_gb(caches)} caches + {vision}"
            f"{_gb(working)} working, of {_gb(stage.free_bytes)} GB free."
        )

    of_trained = f" of {plan.trained_context}" * (budget.context < plan.trained_context)
    return " ".join([f"Context {budget.context}{of_trained}.", *map(on_device, plan.stages)])


def _vision_bytes(stage: Stage) -> int:
    return int(stage.vision.weight_bytes * REPACKING) + stage.vision.working_bytes if stage.vision else 0


def _count_slots(stage: Stage, context: int) -> int:
    """Count the slots whose states and windows fit in an eighth of what weights and context leave."""
    taken = int(stage.weight_bytes * REPACKING) + RESERVE + count_pages(context) * stage.page_bytes
    taken += _vision_bytes(stage) + stage.staging_bytes
    each = stage.slot_bytes + count_swa_pages(stage.window, 1, 0) * stage.swa_page_bytes
    most = min(MAX_NUM_SEQS, stage.max_entries(paged=False) - stage.spare_slots)
    return max(min((stage.free_bytes - taken) // 8 // max(each, 1), most), 1)


def _count_spare_pages(stage: Stage, slots: int, prefill_tokens: int) -> int:
    """Count the pages that fit. The first ones each bring an SWA page with them."""
    spare = stage.free_bytes - sum(Usage.of(stage, 0, slots, prefill_tokens))
    beyond_swa = spare - count_swa_pages(stage.window, slots, prefill_tokens) * stage.swa_page_bytes
    with_swa = spare // max(stage.page_bytes + stage.swa_page_bytes, 1)
    return min(max(with_swa, beyond_swa // max(stage.page_bytes, 1)), stage.max_entries(paged=True))


def _largest_context(plan: Plan, limit: int, sequences: int | None) -> int:
    """Return the largest context that `fit` accepts. A smaller context brings more slots."""

    def overflows(context: int) -> bool:
        return not all(has_room(stage, context, sequences) for stage in plan.stages)

    return PAGE * bisect_left(range(PAGE, min(limit, 1 << 40), PAGE), True, key=overflows)


def _refusal(
    plan: Plan, stage: Stage, usage: Usage, context: int, fitting: int, remedies: Sequence[str]
) -> DeviceMemoryError:
    config = stage.backend.config
    own = [f"ask for a context of {fitting} tokens or less (-c)" if fitting else "choose a smaller file"]
    if fitting and not (config.cache_type_k or config.cache_type_v):
        own.append("quantize the cache (-ctk q8_0 -ctv q8_0)")
    if count_pages(context) > stage.max_entries(paged=True):
        return DeviceMemoryError(
            f"A layer's KV cache for a context of {context} would exceed the {stage.name}'s largest buffer, "
            f"{_gb(stage.backend.info.largest_buffer)} GB; {', or '.join(own)}."
        )
    if usage.vision:
        own.append(f"free the {_gb(usage.vision)} GB for pictures (--no-mmproj)")
    whose = f" of {len(stage.layers)} layers in {plan.depth}" * (len(plan.stages) > 1)
    rest = sum(usage) - usage.weights - usage.kv_cache
    return DeviceMemoryError(
        f"Too little memory: the weights{whose} take {_gb(usage.weights)} GB, a context of {context} takes "
        f"{_gb(usage.kv_cache)} and the rest {_gb(rest)}, but the {stage.name} has "
        f"{_gb(stage.free_bytes)} GB free; {', or '.join([*own, *remedies])}."
    )


def _gb(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.2f}"
