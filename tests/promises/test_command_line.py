"""The released commands, flags and environment variables remain."""

import os
import signal
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from tests.promises.surface import commands, released


@pytest.fixture
def ringlet(monkeypatch, capsys):
    """Run the installed command in this process, and return its status and all of its output."""
    handler = signal.getsignal(signal.SIGINT)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["ringlet", *words])
        with pytest.raises(SystemExit) as ending:
            entry_points(group="console_scripts")["ringlet"].load()()
        return ending.value.code, "".join(capsys.readouterr())

    yield run
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("command", released("commands"))
def test_commands_keep_their_arguments_and_flags(command):
    then, now = released("commands")[command], commands()[command]
    count = len(then["arguments"])
    assert now["arguments"][:count] == then["arguments"]
    assert not any(argument["required"] for argument in now["arguments"][count:])
    for flag, facts in then["flags"].items():
        kept = now["flags"][flag]
        assert set(facts.pop("choices", ())) <= set(kept.get("choices", ())), flag
        assert facts.items() <= kept.items(), flag
    assert [
        flag for flag, facts in now["flags"].items() if facts["required"] and flag not in then["flags"]
    ] == []


@pytest.mark.parametrize("command", released("commands"))
def test_commands_parse_all_of_their_flags(command, ringlet):
    """Help follows the parsing of the whole line. A value that no flag consumes is an unknown option."""
    flags = {flag: facts["values"] for flag, facts in released("commands")[command]["flags"].items()}
    flags |= released("llama_server_flags") if command == "serve" else {}
    flags.pop("--version", None)  # It would end the run before the help.
    values = {
        flag: ["on" if flag in ("-fa", "--flash-attn") else "--nonsense"] * n for flag, n in flags.items()
    }
    words = [word for flag in flags for word in [flag, *values[flag]]]
    status, output = ringlet(*command.split(), *words, "-h")
    assert status == 0 and f"Usage: ringlet {command}" in output, output
    assert ringlet(*command.split(), "--nonsense", "-h")[0] != 0


@pytest.mark.parametrize("variable", ["RINGLET_API_KEY", "LLAMA_API_KEY"])
def test_the_api_key_variables_are_read(variable, ringlet, monkeypatch, tmp_path):
    monkeypatch.setenv(variable, ",")
    status, output = ringlet("serve", str(tmp_path / "missing.gguf"), "--port", "0")
    assert status == 1 and "API key is empty" in output


def test_every_variable_is_read(scripted_file, tmp_path):
    """A process reads its variables once, and warns of each bad value by the variable's name."""
    pytest.importorskip("triton")
    variables = dict.fromkeys(released("variables"), "nonsense")
    variables["RINGLET_MODEL_DRAFT"] = str(tmp_path / "draft.gguf")

    def errors(*words):
        command, environment = [sys.executable, "-m", "ringlet", *words], os.environ | variables
        return subprocess.run(command, env=environment, input="", capture_output=True, text=True).stderr

    output = errors("run", scripted_file, "a", "-n", "1", "--device", "cpu")
    output += errors("check", "embed Q2_0", "--device", "interpreter")
    assert [name for name in variables if name not in output] == ["RINGLET_MODEL_DRAFT"]
    assert "draft.gguf" in output
