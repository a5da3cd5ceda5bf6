"""A follower rank, which holds some layers and runs them on messages from rank 0."""

import gc
import signal
from contextlib import closing
from dataclasses import replace
from typing import Any

from torch import Tensor

from ringlet.backends.base import ScheduledSeq
from ringlet.backends.common.backend import place_of
from ringlet.backends.common.context import as_tensor
from ringlet.engine.core.scheduler import SchedulerOutput
from ringlet.engine.kv_cache.prefix_cache import Copy
from ringlet.engine.planning.budget import Budget
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.hub import locate_model, open_adapters
from ringlet.llm.split.member import Member, for_split, own_backend, plan_of
from ringlet.llm.split.ring import Ring
from ringlet.weights import WeightFile

Body = dict[str, Any]


def follow(rank: int, size: int, rendezvous: str) -> None:
    for number in signal.SIGINT, signal.SIGTERM:  # Rank 0 lets its replies finish, and then ends the others.
        signal.signal(number, signal.SIG_IGN)
    with closing(Ring(rank, size, rendezvous)) as ring:
        follower = Follower(ring)
        try:
            while (message := ring.receive()).body["kind"] != "quit":
                getattr(follower, f"on_{message.body['kind']}")(*message)
        except BaseException as error:
            ring.fail(f"Rank {rank} of the split has failed: {str(error) or type(error).__name__}")
            raise


class Follower:
    """The handler of each kind of message. Slow setup follows the forwarding, so all ranks do it at once."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def on_open(self, body: Body, hidden: None) -> None:
        self._config = for_split(body["arguments"])
        self._backend = own_backend(self._config, self._ring.rank, self._ring.size)
        self._file = WeightFile(locate_model(body["model"]), open_adapters(body["lora"]), self._config)
        self._ring.send(body | {"members": [*body["members"], Member.of(self._backend, self._file)]})

    def on_load(self, body: Body, hidden: None) -> None:
        self._ring.send(body)
        if body["nccl"]:
            self._ring.link_gpus(place_of(self._backend))
        budget = Budget(**body["budget"])
        config = replace(self._config, context=budget.context)
        plan = plan_of(self._file, self._backend, config, body["layers"])
        with self._backend.in_use():
            self._runner = ModelRunner(plan, budget, stages=[plan.stages[self._ring.rank - 1]])

    def on_warm_up(self, body: Body, hidden: None) -> None:
        self._ring.send(body)
        with self._runner.warming_up(body["host_states"]):
            self._runner.warm_up(lambda share: None)

    def on_step(self, body: Body, hidden: Tensor | None) -> None:
        decodes = [ScheduledSeq(*chunk) for chunk in body["decodes"]]
        prefills = [ScheduledSeq(*chunk) for chunk in body["prefills"]]
        before, after = ([Copy(*copy) for copy in body[name]] for name in ("copies_before", "copies_after"))
        with self._backend.in_use():
            step = SchedulerOutput(decodes, prefills, copies_before=before, copies_after=after)
            backbone = self._runner.execute(step, hidden)
            out = backbone.outputs[0][: backbone.batch.live_rows]
            self._ring.send(body, as_tensor(out if self._backend.is_cuda else self._backend.download(out)()))

    def on_unload(self, body: Body, hidden: None) -> None:
        if hasattr(self, "_runner"):
            self._runner.close()
            del self._runner
        gc.collect()
        self._backend.release_memory()
        self._ring.send(body)

    def on_ping(self, body: Body, hidden: None) -> None:
        self._ring.send(body)
