"""A rank that holds some layers, and does as the messages say. It learns all else from rank 0."""

import gc
import signal
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from ringlet.engine.budget import Budget
from ringlet.engine.prefixes import Copy
from ringlet.engine.runner import Runner
from ringlet.engine.scheduler import Step
from ringlet.hub import locate_model
from ringlet.llm.split.member import Member, own_device, plan_of
from ringlet.llm.split.ring import Ring
from ringlet.ops.batch import Chunk
from ringlet.weights import WeightFile, open_adapters

Body = dict[str, Any]


def follow(rank: int, size: int, rendezvous: str) -> None:
    for number in signal.SIGINT, signal.SIGTERM:  # rank 0 lets its replies finish, and then ends the others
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
    """Long work comes after its message is passed on, so that all ranks do it at once."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def on_open(self, body: Body, hidden: None) -> None:
        self._device = own_device(body["device"], body["settings"], self._ring.rank, self._ring.size)
        self._file = WeightFile(locate_model(body["model"]), open_adapters(body["lora"]))
        self._ring.send(body | {"members": [*body["members"], Member.of(self._device, self._file)]})

    def on_load(self, body: Body, hidden: None) -> None:
        self._ring.send(body)
        if body["nccl"]:
            self._ring.link_gpus(self._device.place)
        budget = Budget(**body["budget"])
        plan = plan_of(self._file, self._device, budget.context, body["layers"])
        with self._device.in_use():
            self._runner = Runner(plan, budget, stages=[plan.stages[self._ring.rank - 1]])

    def on_warm_up(self, body: Body, hidden: None) -> None:
        self._ring.send(body)
        self._runner.warm_up(lambda share: None, body["host_states"])

    def on_step(self, body: Body, hidden: Tensor | None) -> None:
        decodes, prefills = ([Chunk(*chunk) for chunk in body[name]] for name in ("decodes", "prefills"))
        before, after = ([Copy(*copy) for copy in body[name]] for name in ("before", "after"))
        with self._device.in_use():
            trunk = self._runner.take(Step(decodes, prefills, before=before, after=after), hidden)
            self._ring.send(body, trunk.hidden[: trunk.batch.live_rows])

    def on_unload(self, body: Body, hidden: None) -> None:
        self.__dict__.pop("_runner", None)
        gc.collect()
        torch.cuda.empty_cache()
        self._ring.send(body)

    def on_ping(self, body: Body, hidden: None) -> None:
        self._ring.send(body)
