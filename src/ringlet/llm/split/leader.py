"""Rank 0's side: it divides the layers, and keeps a step in flight for each rank."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate, count, pairwise
from typing import Any

from torch import Tensor

from ringlet.device import Device
from ringlet.engine.budget import Budget, fit
from ringlet.engine.placement import announce_budget, check_context
from ringlet.engine.plan import Plan
from ringlet.engine.scheduler import Step
from ringlet.errors import InputError, ModelError
from ringlet.llm.split.member import Member, own_device, plan_of
from ringlet.llm.split.ring import Message, Ring
from ringlet.models import open_model
from ringlet.progress import note
from ringlet.weights import AdapterScales, WeightFile


def divide(depth: int, memories: Sequence[int]) -> list[int]:
    """Layers in proportion to memory, and one at least."""
    spare = depth - len(memories)
    if spare < 0:
        raise InputError(f"The model has {depth} layers; give --split no more than that.")
    cuts = [round(spare * before / max(sum(memories), 1)) for before in accumulate(memories[:-1], initial=0)]
    return [1 + stop - start for start, stop in pairwise([*cuts, spare])]


class Leader:
    """An `engine.Upstream`."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self.size = ring, ring.size
        self._numbers, self._flight = count(), deque[tuple[int, Step]]()

    def choose(
        self, model: str, device: str, lora: AdapterScales | None, settings: Mapping[str, Any]
    ) -> Device:
        """Each rank finds these on its own machine. Returns this one's device."""
        self._choice = {"model": model, "device": device, "lora": lora, "settings": settings}
        return own_device(device, settings, 0, self.size)

    def on_break(self, call: Callable[[], object]) -> None:
        self._ring.on_break = call
        if self._ring.error:
            call()

    def place(
        self, file: WeightFile, device: Device, context: int | None, sequences: int | None
    ) -> tuple[Plan, Budget]:
        check_context(context)
        others = self._await(self._send("open", members=[], **self._choice)).body["members"]
        members = [*map(Member._make, others), Member.of(device, file)]
        if len({member.file_bytes for member in members}) > 1:
            raise ModelError(f"The ranks have different files for {file.path}; give each the same one.")
        sharing = Counter(member.home for member in members)
        free = {member.home: member.free_bytes // sharing[member.home] for member in members}
        *layers, _ = divide(open_model(file, context).depth, [free[member.home] for member in members])
        plan = plan_of(file, device, context, layers)
        plan.hardware = " + ".join(member.name for member in members)
        for stage, member in zip(plan.stages, members, strict=True):
            stage.free_bytes, stage.name = free[member.home], member.name
        budget = fit(plan, context, sequences)
        nccl = len(sharing) == self.size and all(member.is_gpu for member in members)
        self._send("load", layers=layers, budget=asdict(budget), nccl=nccl)
        if nccl:
            self._ring.link_gpus(device.place)
        counts = " + ".join(str(len(stage.layers)) for stage in plan.stages)
        note(f"{counts} layers on {self.size} ranks, joined by {'NCCL' if nccl else 'Gloo'}. Drafts are off.")
        announce_budget(plan, budget)
        return plan, budget

    def warm_up(self, host_states: int) -> None:
        self._send("warm_up", host_states=host_states)

    def wait(self) -> None:
        self._await(self._send("ping"))

    def pull(self, schedule: Callable[[int], Step | None]) -> tuple[Step | None, Tensor | None]:
        while len(self._flight) < self.size and (step := schedule(self.size - len(self._flight))):
            work = {name: getattr(step, name) for name in ("decodes", "prefills", "before", "after")}
            self._flight.append((self._send("step", **work), step))
        if not self._flight:
            return None, None
        number, step = self._flight.popleft()
        return step, self._await(number).hidden

    def forget(self) -> None:
        self._flight.clear()

    def unload(self) -> None:
        self.forget()
        self._send("unload")

    def _send(self, kind: str, **body: object) -> int:
        self._ring.send({"kind": kind, "number": (number := next(self._numbers)), **body})
        return number

    def _await(self, number: int) -> Message:
        """Earlier messages are those that nobody waits for."""
        while (message := self._ring.receive()).body["number"] != number:
            pass
        return message
