"""Chooses how many layers the GPU takes.

The CPU takes the embedding and the first layers, and the GPU the last ones and the head. So a step crosses
the bus once, the GPU holds no table of which it would read one row, and the widest matmul and sampling run
on it. A tied table lies on both sides. On request the CPU also takes routed experts of the GPU's layers.
"""

from bisect import bisect_left

from ringlet.backends.base import Backend
from ringlet.config import EngineConfig
from ringlet.engine.planning.budget import MIN_CONTEXT, Budget, fit, has_room, summarize
from ringlet.engine.planning.plan import Plan
from ringlet.progress import note
from ringlet.weights import WeightFile

SPLIT_CONTEXT = 4096  # A GPU that cannot take every layer keeps room for this much context.


def announce_budget(plan: Plan, budget: Budget) -> None:
    note(summarize(plan, budget))
    if budget.context > plan.trained_context:
        note(f"The model was trained on {plan.trained_context} tokens; its text will suffer past them.")
    elif (plan.config.context or 0) > budget.context and not plan.causal:
        note(f"An encoder reads no more tokens than it was trained on, so the context is {budget.context}.")


class Placement:
    """Chooses a `plan`, and loads nothing. With no `config.gpu_layers` the GPU takes as many as fit."""

    def __init__(self, file: WeightFile, backend: Backend, config: EngineConfig) -> None:
        self._file, self._backend, self._config = file, backend, config
        self._context, self._sequences = config.context, config.max_num_seqs
        self._asked, self._has_gpu = config.gpu_layers, backend.info.is_accelerator
        self.plan = self._whole = Plan(file, backend, config)
        self._least = config.context or min(self._whole.trained_context, MIN_CONTEXT)
        if self._has_gpu:
            if config.n_cpu_moe and self._whole.has_experts:
                self._whole = self._split(self._whole.depth)
            self.plan = self._fullest() if self._asked is None else self._by_hand(self._asked)

    def budget(self) -> Budget:
        """Divide the memory, or raise a `DeviceError` that says what would fit."""
        remedies = [] if self._fits(self.plan, self._least) else self._remedies()
        return fit(self.plan, self._context, self._sequences, remedies)

    def announce(self, budget: Budget) -> None:
        plan, gpu = self.plan, self._backend.info.name
        if self._asked and not self._has_gpu:
            note("No GPU is in use, so -ngl has no effect.")
        elif 0 < (self._asked or 0) < plan.last_stage_layers:
            count = plan.last_stage_layers
            note(f"The last {count} layers share KV caches, so the {gpu} takes none for -ngl under {count}.")
        elif plan is not self._whole:
            cause = "" if self._asked is not None and self._asked < plan.depth else "For lack of memory, "
            rest = "the rest" if plan.gpu_layers < plan.depth else "the embedding"
            note(f"{cause}{plan.gpu_layers} of {plan.depth} layers run on the {gpu}, and {rest} on the CPU.")
        if offloads := plan.stages[0].offloads:
            note(f"The experts of {len(offloads)} of the {gpu}'s layers run on the CPU.")
        elif self._config.n_cpu_moe:
            note("No layer on a GPU has experts to give to the CPU, so --n-cpu-moe has no effect.")
        if self._config.spec_type == "mtp" and plan.spec_method == "lookup":
            note("The file has no MTP block, so drafts come from lookup.")
        announce_budget(plan, budget)

    def _by_hand(self, gpu_layers: int) -> Plan:
        if gpu_layers >= self._whole.depth and self._fits(self._whole, self._least):
            return self._whole
        return self._split(min(gpu_layers, self._whole.depth))

    def _fullest(self) -> Plan:
        # Beside an integrated GPU the CPU has no memory of its own to offer.
        if self._backend.info.is_integrated or self._fits(self._whole, self._least):
            return self._whole
        roomy = self._context or min(self._whole.trained_context, SPLIT_CONTEXT)
        plan = self._fill_gpu(roomy)
        return plan if roomy == self._least or self._fits(plan, roomy) else self._fill_gpu(self._least)

    def _fill_gpu(self, context: int) -> Plan:
        def overflows(gpu_layers: int) -> bool:
            return not has_room(self._split(gpu_layers).stages[-1], context, self._sequences)

        least = self._whole.last_stage_layers
        return self._split(least - 1 + bisect_left(range(least, self._whole.depth + 1), True, key=overflows))

    def _split(self, gpu_layers: int) -> Plan:
        cpu = self._backend.host()
        if gpu_layers < self._whole.last_stage_layers:
            return Plan(self._file, cpu, self._config)
        ahead = [(cpu, self._whole.depth - gpu_layers)]
        return Plan(self._file, self._backend, self._config, ahead=ahead, vision=self._whole.vision)

    def _fits(self, plan: Plan, context: int) -> bool:
        return all(has_room(stage, context, self._sequences) for stage in plan.stages)

    def _remedies(self) -> list[str]:
        """Return the remedies for a refusal that lie in another split between CPU and GPU."""
        if not self._has_gpu:
            return []
        if self._asked is not None:
            fullest = self._fullest()
            if self._fits(fullest, self._least):
                return [f"put {fullest.gpu_layers} layers on the GPU (-ngl {fullest.gpu_layers})"]
        elif self._least > MIN_CONTEXT and self._fits(self._fill_gpu(MIN_CONTEXT), MIN_CONTEXT):
            return ["leave out -c to take what fits"]
        return []
