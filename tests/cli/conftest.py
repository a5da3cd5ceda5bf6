import io
import sys
from dataclasses import dataclass

import pytest

from ringlet.cli.app import run_app
from tests.support.scripted import write_scripted


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def complaint(self):
        """The one line of a failure, after any notes on progress."""
        *notes, last = self.err.splitlines()
        assert (self.status, self.out) == (1, "")
        assert last.startswith("error: ")
        assert not any("error" in line.lower() for line in notes)
        return last


@pytest.fixture(scope="session")
def scripted_file(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("cli") / "scripted.gguf")


@pytest.fixture
def ringlet(monkeypatch, capsys):
    """Runs a command line in this process, which saves importing PyTorch each time."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["ringlet", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            run_app()
        return Outcome(ending.value.code, *capsys.readouterr())

    return run
