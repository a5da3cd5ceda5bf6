"""Describes the public surface as JSON values. The recorder and the tests both use these functions."""

import inspect
import json
import re
from pathlib import Path
from pkgutil import resolve_name

import torch
import typer

import ringlet
from ringlet.cli import app

DATA = Path(__file__).with_name("data")


def released(part: str):
    """Return one part of what `record.py` wrote down about the release."""
    return json.loads((DATA / "surface.json").read_text(encoding="utf-8"))[part]


def parameters(name: str) -> list[str]:
    """Spell each parameter of a callable as "KIND name=default". `**keywords` are tested by calling."""
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(resolve_name(name)).parameters.values()
        if p.kind is not p.VAR_KEYWORD
    ]


def schema(op: str) -> str:
    for name in ringlet.ops.__all__:
        getattr(ringlet.ops, name)  # An op is registered when its function is first looked up.
    return str(getattr(torch.ops.ringlet, op).default._schema)


def commands() -> dict[str, dict]:
    """Describe the arguments and flags of each command. The root command has the empty name."""
    root = typer.main.get_command(vars(app).get("app") or app.build_app())  # The release has `app`.
    return {name: _command(command) for name, command in {"": root, **root.commands}.items()}


def _command(command) -> dict:
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    options = [p for p in command.params if p.param_type_name == "option"]
    context = typer.Context(command)
    return {
        "arguments": [{"required": p.required, "count": p.nargs} for p in arguments],
        "flags": {flag: _flag(p, context) for p in options for flag in [*p.opts, *p.secondary_opts]},
    }


def _flag(option, context) -> dict:
    facts = {"values": 0 if option.is_flag else option.nargs, "required": option.required}
    if option.multiple:
        facts["repeats"] = True
    if option.default is not None:
        facts["default"] = option.default
    if choices := re.search(r"[\w-]+(\|[\w-]+)+", (option.get_help_record(context) or [""])[0]):
        facts["choices"] = choices[0].split("|")
    return facts
