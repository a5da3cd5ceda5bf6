"""Assembles a kernel's WGSL from its template, and from declarations of its arguments.

A template is a `.wgsl` file with Jinja's statements on lines that start with `#`. It defines `main()`, and
sees each constant argument both in Jinja and, if it is a number, as a WGSL constant.
"""

import math
import re
from functools import cache
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

TEMPLATES = Environment(
    loader=PackageLoader("ringlet.backends.webgpu", ""),
    line_statement_prefix="#",
    undefined=StrictUndefined,
    auto_reload=False,
)
TEMPLATES.globals["gcd"] = math.gcd
TEMPLATES.globals["powers_under"] = lambda stop: [1 << i for i in range((stop - 1).bit_length())]


class Binding(NamedTuple):
    """What the source needs to know of a buffer argument. Rows have `lanes` of 1 or 4, and arrays 0."""

    name: str
    element: str
    read_only: bool = False
    lanes: int = 0
    start: int = 0
    stride: int = 0
    width: int = 0


def literal(value: Any) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return f"{value}u"
    return f"f32({value!r})" if isinstance(value, float) else None


@cache
def assemble(
    template: str,
    bindings: tuple[Binding, ...],
    params: tuple[str, ...],
    constants: tuple[tuple[str, Any], ...],
) -> str:
    numbers = {name: text for name, value in constants if (text := literal(value))}
    bound = {binding.name for binding in bindings}
    return TEMPLATES.get_template("core/kernel.wgsl").render(
        dict(constants),
        template=f"{template}.wgsl",
        bindings=bindings,
        bound=bound,
        params=params,
        numbers=numbers,
    )


def workgroup_arrays(source: str) -> list[tuple[str, str, int]]:
    """Return the name, the element type and the length of each array in workgroup memory."""
    declared = re.findall(r"var<workgroup> (\w+): array<(.+), (\d+)>;", source)
    assert len(declared) == source.count("var<workgroup>"), "Workgroup memory is declared as sized arrays."
    return [(name, element, int(length)) for name, element, length in declared]


@cache
def workgroup_bytes(source: str) -> int:
    """Count the workgroup memory, since wgpu lets a kernel ask for more than the adapter has."""
    sizes = {
        "vec2f": 8,
        "vec2u": 8,
        "vec4h": 8,
        "vec4f": 16,
        "vec4u": 16,
        "f32": 4,
        "u32": 4,
        "atomic<u32>": 4,
    }
    return sum(sizes[element] * length for _, element, length in workgroup_arrays(source))
