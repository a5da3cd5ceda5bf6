"""Drafts from the file's own block for multi-token prediction (MTP).

The block's KV cache is a layer's like any other: every step writes it, so the prefix cache holds it too.
A draft's entries rest on guessed hidden states, and the step that verifies the draft writes them again.
"""

import weakref
from collections.abc import Sequence
from functools import cached_property

from ringlet.backends.base import Bucket, Program, pending_token
from ringlet.engine.core.request import SamplingRequest
from ringlet.engine.planning.plan import MTP_STATE
from ringlet.engine.spec_decode.acceptance import AcceptanceRate
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.graph.ir import Graph, Node
from ringlet.graph.ops.sample import Sample


class MtpBlock:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._workspace = runner, runner.workspaces[-1]

    @cached_property
    def program(self) -> Program:
        """The block, the head and the sampler. The outputs are the hidden state and the next one."""
        stage = self._workspace.stage
        assert stage.mtp
        (state,), (next_state, logits) = stage.mtp.inputs, stage.mtp.outputs
        # As an output, the state shares no memory with the next one.
        graph = Graph([state], [*stage.mtp.schedule(), Node.of(Sample(), logits)], [state, next_state])
        with self._runner.compiling(stage.backend):
            table = self._runner.sampling_table(1)
            return self._workspace.compile(graph, Bucket(1, 0), arena=stage.backbone, sampling=table)

    def draft(self, request: SamplingRequest, count: int) -> list[int]:
        """Draft `count` tokens. Each stays on the device for the next, so the host waits only once."""
        program, backend, slot = self.program, self._runner.backend, request.slot
        (state, next_state), table = program.outputs, program.bindings.sampling
        (last_states,), slots = self._workspace.caches[MTP_STATE], self._runner.budget.draft_slots[:count]
        assert table
        self._workspace.lora_scales.load([request.lora_scales])
        drafts: list[int] = []
        for draft_slot in slots:
            backend.copy(next_state if drafts else last_states[slot : slot + 1], state)
            token, computed = drafts[-1:] or request.token_ids[-1:], request.num_computed_tokens + len(drafts)
            program.batch.load([request.as_scheduled(token, computed)], [])
            table.load([request.sampling_metadata(drafts, draft_slot)])
            program.run()
            drafts.append(pending_token(draft_slot))
        return [int(token) for token in backend.download(self._runner.latest[slots.start : slots.stop])()]


class MtpProposer:
    """Drafts from the MTP block, with the request's own random numbers so that more drafts are accepted."""

    max_sequences = 4

    def __init__(self, block: MtpBlock, cost: float, request: SamplingRequest) -> None:
        self._block, self.cost, self._rate = block, cost, AcceptanceRate()
        self._request = weakref.proxy(request)  # The proposer lives only as long as the request.

    def acceptance_rates(self, token_ids: Sequence[int], count: int) -> list[float]:
        return [self._rate.update(token_ids)] * count

    def propose(self, token_ids: Sequence[int], count: int) -> list[int]:
        self._rate.proposed = drafts = self._block.draft(self._request, count)
        return drafts
