"""Chooses how many layers, and how many layers' experts, the GPU takes.

The CPU takes the embedding and the first layers, and the GPU the last ones and the head. So a step crosses
the bus once, the GPU holds no table of which it would read one row, and the widest matmul and sampling run
on it. A tied table lies on both sides. A mixture gives up its routed experts before any whole layer.
"""

from bisect import bisect_left
from functools import cache, partial

from ringlet import host
from ringlet.backends.base import Backend
from ringlet.config import EngineConfig
from ringlet.engine.planning.budget import (
    AMPLE_CONTEXT,
    MIN_CONTEXT,
    MIN_STEP_TOKENS,
    RESERVE,
    Budget,
    Usage,
    fit,
    has_room,
    summarize,
)
from ringlet.engine.planning.host_experts import HostExperts, asked_layers, moe_layers, override_notes
from ringlet.engine.planning.plan import Plan
from ringlet.graph.ops.state import count_pages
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
        self._moe_layers = [layer for layer in moe_layers(file) if layer < self._whole.depth]
        self._experts = HostExperts(asked_layers(file, config))
        self._experts_by_hand = bool(config.n_cpu_moe or config.override_tensor)
        if self._has_gpu:
            if self._experts.layers:
                self._whole = self._split(self._whole.depth)
                if not self._fits(self._whole, self._least):
                    self._experts = self._experts._replace(streamed=False)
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
        elif plan is not self._whole and (plan.gpu_layers < plan.depth or not plan.stages[0].offloads):
            cause = "" if self._asked is not None and self._asked < plan.depth else "For lack of memory, "
            rest = "the rest" if plan.gpu_layers < plan.depth else "the embedding"
            note(f"{cause}{plan.gpu_layers} of {plan.depth} layers run on the {gpu}, and {rest} on the CPU.")
        self._announce_experts()
        if self._config.spec_type == "mtp" and plan.spec_method == "lookup":
            note("The file has no MTP block, so drafts come from lookup.")
        announce_budget(plan, budget)

    def _announce_experts(self) -> None:
        plan, gpu = self.plan, self._backend.info.name
        if self._config.moe_cache_mib and not plan.stages[-1].expert_caches:
            note("--moe-cache-mib has no effect without experts on the CPU and room for one of each layer.")
        if not (offloads := plan.stages[0].offloads):
            if self._experts_by_hand:
                flag = "--n-cpu-moe" if self._config.n_cpu_moe else "-ot"
                note(f"No layer on a GPU has experts to give to the CPU, so {flag} has no effect.")
            return
        cause = "The" if self._experts_by_hand else "For lack of memory, the"
        note(f"{cause} experts of {len(offloads)} of the {gpu}'s layers run on the CPU.")
        if not plan.host_experts.streamed:
            note(f"The {gpu} has no room for copies, so the CPU multiplies by them for prompts too.")
        elif not plan.stages[-1].streamed:
            note(f"The {gpu} cannot stream these experts, so the CPU multiplies by them for prompts too.")
        for remark in override_notes(self._file, self._config):
            note(remark)

    def _by_hand(self, gpu_layers: int) -> Plan:
        if gpu_layers >= self._whole.depth and self._fits(self._whole, self._least):
            return self._whole
        return self._split(min(gpu_layers, self._whole.depth))

    def _fullest(self) -> Plan:
        if self._fits(self._whole, self._least):
            return self._whole
        roomy = self._context or min(self._whole.trained_context, SPLIT_CONTEXT)
        # Beside an integrated GPU the CPU can offer only the host's memory beyond that GPU's share.
        if self._backend.info.is_integrated and not self._fits_host(roomy):
            return self._whole
        experts = self._experts
        if self._moe_layers and not self._experts_by_hand and self._backend.info.offloads_experts:
            if plan := self._fill_with_experts(roomy):
                return plan
            experts = HostExperts(frozenset(self._moe_layers), streamed=False)
        plan = self._fill_gpu(roomy, experts)
        if roomy == self._least or self._fits(plan, roomy):
            return plan
        return self._fill_gpu(self._least, experts)

    def _fill_with_experts(self, roomy: int) -> Plan | None:
        """Keep every layer on the GPU, with as many experts as fit. Room for fast prompts comes first."""
        ample, (best, *_, least) = self._context or AMPLE_CONTEXT, self._backend.info.prefill_sizes
        aims = (  # Each is a context, the prompt tokens in a step, and whether prompts stream the experts.
            (min(ample, self._whole.trained_context), best, True),
            (roomy, least, True),
            (roomy, least, False),
        )

        @cache
        def giving(count: int, streamed: bool) -> Plan:
            return self._split(self._whole.depth, HostExperts(frozenset(self._moe_layers[:count]), streamed))

        def fits(context: int, step: int, streamed: bool, count: int) -> bool:
            return has_room(giving(count, streamed).stages[-1], max(context, roomy), self._sequences, step)

        for aim in aims:
            if fits(*aim, most := len(self._moe_layers)):
                return giving(bisect_left(range(most), True, key=partial(fits, *aim)), aim[-1])
        return None

    def _fill_gpu(self, context: int, experts: HostExperts | None = None) -> Plan:
        def overflows(gpu_layers: int) -> bool:
            return not has_room(self._split(gpu_layers, experts).stages[-1], context, self._sequences)

        least = self._whole.last_stage_layers
        fitting = bisect_left(range(least, self._whole.depth + 1), True, key=overflows)
        return self._split(least - 1 + fitting, experts)

    def _split(self, gpu_layers: int, experts: HostExperts | None = None) -> Plan:
        cpu = self._backend.host()
        if gpu_layers < self._whole.last_stage_layers:
            return Plan(self._file, cpu, self._config)
        ahead = [(cpu, self._whole.depth - gpu_layers)]
        experts, vision = experts or self._experts, self._whole.vision
        return Plan(self._file, self._backend, self._config, ahead=ahead, host_experts=experts, vision=vision)

    def _fits(self, plan: Plan, context: int) -> bool:
        return all(has_room(stage, context, self._sequences) for stage in plan.stages)

    def _fits_host(self, context: int) -> bool:
        """Tell whether the host's memory holds the whole model, and the reserve of a second stage."""
        sizes = count_pages(context), self._sequences or 1, MIN_STEP_TOKENS
        needed = sum(sum(Usage.of(stage, *sizes)) for stage in self._whole.stages)
        return needed + RESERVE <= host.free_memory()

    def _remedies(self) -> list[str]:
        """Return the remedies for a refusal that lie in another split between CPU and GPU."""
        if not self._has_gpu:
            return []
        if self._asked is not None:
            fullest = self._fullest()
            if self._fits(fullest, self._least):
                if fullest.host_experts != self._experts:
                    return ["leave out -ngl to keep the experts that do not fit in host memory"]
                return [f"put {fullest.gpu_layers} layers on the GPU (-ngl {fullest.gpu_layers})"]
        elif self._least > MIN_CONTEXT and self._fits(self._fill_gpu(MIN_CONTEXT), MIN_CONTEXT):
            return ["leave out -c to take what fits"]
        return []
