"""Lets a package export a name without importing its module until the name is used. Private."""

from collections.abc import Callable
from importlib import import_module


def lazy_exports(package: str, modules: dict[str, str]) -> Callable[[str], object]:
    """Return a package's `__getattr__`. `modules` gives the module within it that defines each name."""

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find
