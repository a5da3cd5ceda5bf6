"""`--help` shows each command's whole summary, and explains every parameter."""

import inspect

import pytest
from typer.main import get_command

from ringlet.cli.app import build_app

COMMANDS = get_command(build_app()).commands


def squeezed(text):
    """Drop whitespace, since help is wrapped at spaces and at hyphens."""
    return "".join(text.split())


def test_the_list_of_commands_has_whole_summaries(ringlet):
    shown = squeezed(ringlet("--help").out)
    assert len(COMMANDS) >= 8
    for name, command in COMMANDS.items():
        summary = inspect.cleandoc(command.help).partition("\n\n")[0]
        assert summary.endswith(".")
        assert squeezed(name + summary) in shown


@pytest.mark.parametrize("name", COMMANDS)
def test_every_parameter_has_help_that_stands_alone(ringlet, name):
    shown = squeezed(ringlet(name, "--help").out)
    for parameter in COMMANDS[name].params:
        assert parameter.help, parameter.name
        assert squeezed(parameter.help) in shown
        assert not parameter.help.startswith(("Likewise", "Of ", "It ", "The same", "As for"))
