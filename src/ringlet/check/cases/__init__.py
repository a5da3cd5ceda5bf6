"""Edge cases for every kernel, by name, in one file for each kind of op. Private."""

from collections.abc import Sequence

from ringlet.check.cases import (
    attention,
    delta,
    encoder,
    experts,
    host_experts,
    latent_attention,
    matmul,
    pictures,
    public,
    rowwise,
    sample,
    selective_scan,
    sparse_attention,
)
from ringlet.check.harness.case import Case
from ringlet.errors import InputError

CASES: dict[str, Case] = {
    name: case
    for module in (
        matmul,
        experts,
        host_experts,
        rowwise,
        attention,
        latent_attention,
        delta,
        selective_scan,
        sparse_attention,
        sample,
        encoder,
        pictures,
        public,
    )
    for name, case in module.cases()
}


def select(patterns: Sequence[str]) -> dict[str, Case]:
    """Return the cases whose names contain any of the patterns, ignoring case. No patterns selects all."""

    def named(pattern: str) -> set[str]:
        if names := {name for name in CASES if pattern.lower() in name.lower()}:
            return names
        raise InputError(f"No case has {pattern!r} in its name; `ringlet check --list` names them all.")

    wanted = set().union(*map(named, patterns or [""]))
    return {name: case for name, case in CASES.items() if name in wanted}
