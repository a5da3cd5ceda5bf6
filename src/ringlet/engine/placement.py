"""How many layers the GPU takes.

The CPU takes the embedding and the first layers, and the GPU the last ones and the head. So a step crosses
the bus once, the GPU holds no table of which it would read one row, and the widest matmul and the draw run
on it. A tied table lies on both sides. On request the CPU also takes routed experts of the GPU's layers.
"""

from bisect import bisect_left
from numbers import Integral

from ringlet.device import Device, pick_device
from ringlet.engine.budget import LEAST_CONTEXT, Budget, fit, has_room, summarize
from ringlet.engine.plan import Plan
from ringlet.errors import InputError
from ringlet.progress import note
from ringlet.weights import WeightFile

SPLIT_CONTEXT = 4096  # a GPU that cannot take every layer keeps room for this much


def check_context(context: int | None) -> None:
    if context is not None and not (isinstance(context, Integral) and context > 0):
        raise InputError(f"The context cannot be {context!r}; give a positive whole number of tokens.")


def announce_budget(plan: Plan, budget: Budget) -> None:
    note(summarize(plan, budget))
    if budget.context > plan.trained_context:
        note(f"The model was trained on {plan.trained_context} tokens; its text will suffer past them.")


class Placement:
    """Chooses a `plan`, and loads nothing. With no `gpu_layers` the GPU takes as many as fit."""

    def __init__(
        self,
        file: WeightFile,
        device: Device,
        *,
        context: int | None = None,
        sequences: int | None = None,
        gpu_layers: int | None = None,
    ) -> None:
        check_context(context)
        if gpu_layers is not None and not (isinstance(gpu_layers, Integral) and gpu_layers >= 0):
            raise InputError(f"gpu_layers cannot be {gpu_layers!r}; give a whole number, 0 or more.")
        self._file, self._device, self._context, self._sequences = file, device, context, sequences
        self._asked, self._has_gpu = gpu_layers, device.kernels == "triton"
        self.plan = self._whole = Plan(file, device, context=context)
        self._least = context or min(self._whole.trained_context, LEAST_CONTEXT)
        if self._has_gpu:
            if device.settings.n_cpu_moe and self._whole.routes:
                self._whole = self._split(self._whole.depth)
            self.plan = self._fullest() if gpu_layers is None else self._by_hand(gpu_layers)

    def budget(self) -> Budget:
        """Or the refusal of what does not fit."""
        remedies = [] if self._fits(self.plan, self._least) else self._remedies()
        return fit(self.plan, self._context, self._sequences, remedies)

    def announce(self, budget: Budget) -> None:
        plan, gpu = self.plan, self._device.name
        if self._asked and not self._has_gpu:
            note("No GPU is in use, so -ngl has no effect.")
        elif plan is not self._whole:
            cause = "" if self._asked is not None and self._asked < plan.depth else "For lack of memory, "
            rest = "the rest" if plan.gpu_layers < plan.depth else "the embedding"
            note(f"{cause}{plan.gpu_layers} of {plan.depth} layers run on the {gpu}, and {rest} on the CPU.")
        if errands := plan.stages[0].errands:
            note(f"The experts of {len(errands)} of the {gpu}'s layers run on the CPU.")
        elif self._device.settings.n_cpu_moe:
            note("No layer on a GPU has experts to give to the CPU, so --n-cpu-moe has no effect.")
        if self._device.settings.spec_type == "mtp" and plan.drafts == "lookup":
            note("The file has no MTP block, so drafts come from lookup.")
        announce_budget(plan, budget)

    def _by_hand(self, gpu_layers: int) -> Plan:
        if gpu_layers >= self._whole.depth and self._fits(self._whole, self._least):
            return self._whole
        return self._split(min(gpu_layers, self._whole.depth))

    def _fullest(self) -> Plan:
        if self._fits(self._whole, self._least):
            return self._whole
        roomy = self._context or min(self._whole.trained_context, SPLIT_CONTEXT)
        plan = self._fill_gpu(roomy)
        return plan if roomy == self._least or self._fits(plan, roomy) else self._fill_gpu(self._least)

    def _fill_gpu(self, context: int) -> Plan:
        def overflows(gpu_layers: int) -> bool:
            return not has_room(self._split(gpu_layers).stages[-1], context, self._sequences)

        return self._split(bisect_left(range(1, self._whole.depth + 1), True, key=overflows))

    def _split(self, gpu_layers: int) -> Plan:
        cpu = pick_device("cpu", self._device.settings)
        if not gpu_layers:
            return Plan(self._file, cpu, context=self._context)
        ahead = [(cpu, self._whole.depth - gpu_layers)]
        return Plan(self._file, self._device, ahead=ahead, context=self._context)

    def _fits(self, plan: Plan, context: int) -> bool:
        return all(has_room(stage, context, self._sequences) for stage in plan.stages)

    def _remedies(self) -> list[str]:
        """Those that lie in another split."""
        if not self._has_gpu:
            return []
        if self._asked is not None:
            fullest = self._fullest()
            if self._fits(fullest, self._least):
                return [f"put {fullest.gpu_layers} layers on the GPU (-ngl {fullest.gpu_layers})"]
        elif self._least > LEAST_CONTEXT and self._fits(self._fill_gpu(LEAST_CONTEXT), LEAST_CONTEXT):
            return ["leave out -c to take what fits"]
        return []
