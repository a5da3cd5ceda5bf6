"""A back end's table of lowerings: for each op, the function that binds its kernels."""

import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from ringlet.backends.base import Launch
from ringlet.backends.common.host_call import lower_join, lower_offload
from ringlet.backends.common.ngram import lower_ngram
from ringlet.errors import DeviceError
from ringlet.graph.memory import Needs
from ringlet.graph.offload import Join, Offload
from ringlet.graph.ops.base import Op
from ringlet.graph.ops.ngram import NgramEmbed

Lowering = Callable[[Any, Any, Sequence[Any], Sequence[Any]], list[Launch]]  # op, context, in, out
NeedsOf = Callable[[Any, int, Any], Needs]  # op, rows, device
F = TypeVar("F", bound=Lowering)


class Entry(NamedTuple):
    lower: Lowering
    needs: NeedsOf | None = None


class Lowerings:
    """An instance is the `@lowers(Op)` decorator of the back end in `package`.

    The package's modules are imported when the first op is looked up, so no list of them is kept, and a
    machine pays only for the kernels that it runs. Those named in `without` are left alone.
    """

    def __init__(self, package: str, *, without: Collection[str] = ()) -> None:
        self._package, self._without = package, without
        self._entries: dict[type[Op], Entry] = {
            Offload: Entry(lower_offload),
            Join: Entry(lower_join),
            NgramEmbed: Entry(lower_ngram),
        }

    def __call__(self, op: type[Op], *, needs: NeedsOf | None = None) -> Callable[[F], F]:
        def register(lower: F) -> F:
            self._entries[op] = Entry(lower, needs)
            return lower

        return register

    @cached_property
    def entries(self) -> Mapping[type[Op], Entry]:
        self._import_all(self._package)
        return self._entries

    def _import_all(self, name: str) -> None:
        for module in pkgutil.iter_modules(getattr(import_module(name), "__path__", [])):
            if module.name not in self._without:
                self._import_all(f"{name}.{module.name}")

    def of(self, op: Op, device: Any) -> Entry:
        if type(op) not in self.entries:
            name = type(op).__name__
            raise DeviceError(f"The {device.name} has no kernel for {name}; try another --device.")
        return self.entries[type(op)]
