"""What fits the device: the context, the number of sequences, and the size of a step."""

from dataclasses import dataclass

from ringlet.device import Device
from ringlet.engine.plan import Plan
from ringlet.errors import DeviceError
from ringlet.ops.batch import PAGE, count_pages

MOST_SEQUENCES = 32
LEAST_CONTEXT = 512
AMPLE_CONTEXT = 16384  # a step's size gives way until this much fits
RESERVE = 512 << 20  # scratch, repacking, kernels and their recordings
REPACKING = 1.05  # the most that a weight grows on the device


@dataclass(frozen=True)
class Budget:
    context: int  # tokens in one sequence
    pages: int  # that all sequences share
    slots: int
    prefill_tokens: int  # in one step


def fit(plan: Plan, device: Device, context: int | None, sequences: int | None) -> Budget:
    """With no `context`, the largest that fits, up to the trained one. Refuses before anything is loaded."""
    free, weights = device.free_memory(), int(plan.weight_bytes * REPACKING)
    page, slot = max(plan.page_bytes, 1), max(plan.slot_bytes, 1)
    slots = sequences or min(max((free - weights - RESERVE) // 8 // slot, 1), MOST_SEQUENCES)
    wanted = context or plan.trained_context
    for prefill_tokens in (2048, 512, 128) if device.is_gpu else (512, 128):
        working = RESERVE + 4 * sum(plan.arena_sizes(slots, prefill_tokens)) + slots * slot
        working += plan.unpacking_bytes(slots, prefill_tokens)
        fitting = (free - weights - working) // page * PAGE
        if fitting >= (context or min(wanted, AMPLE_CONTEXT)):
            break
    if fitting < (least := context or min(wanted, LEAST_CONTEXT)):
        remedy = (
            f"ask for a context of {fitting} tokens or less" if fitting >= PAGE else "choose a smaller file"
        )
        raise DeviceError(
            f"Too little memory: the weights take {_gb(weights)}, a context of {least} takes "
            f"{_gb(count_pages(least) * page)} and the rest {_gb(working)}, but the {device.name} has "
            f"{_gb(free)} free; {remedy}."
        )
    context = min(wanted, fitting)
    # A part-filled page for each further sequence, where there is room.
    return Budget(context, min(count_pages(context) + slots - 1, fitting // PAGE), slots, prefill_tokens)


def _gb(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.2f} GB"
