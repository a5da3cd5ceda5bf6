"""What only a real process shows: imports, signals and pipes."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from subprocess import DEVNULL, PIPE

import pytest

from tests.support.checkpoints import save_checkpoint, tiny_model
from tests.support.scripted import write_scripted

PATIENCE = 120  # seconds, after which a hang is a failure


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """PyTorch's idle threads spin, which starves the tests that run beside these."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, stdin=DEVNULL, capture_output=True, encoding="utf-8", timeout=PATIENCE)


def main_after(preparation, *arguments):
    return python(
        "-c", f"import signal, sys\n{preparation}\nfrom ringlet.cli import main\nmain()", *arguments
    )


@contextmanager
def started(*arguments, **streams):
    with subprocess.Popen([sys.executable, "-m", "ringlet", *map(str, arguments)], **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def test_help_and_version_need_no_torch():
    without_torch = "sys.modules['torch'] = None"
    assert "--top-k" in main_after(without_torch, "run", "--help").stdout
    assert main_after(without_torch, "--version").stdout.startswith("ringlet 0.")


def test_info_imports_no_scheduler_no_grammar_and_no_other_command(scripted_file):
    unneeded = "ringlet.engine.engine", "llguidance", "jinja2", "ringlet.cli.serve"
    without = f"sys.modules.update(dict.fromkeys({unneeded}))"
    assert "KV cache" in main_after(without, "info", scripted_file, "--device", "cpu").stdout


def test_ctrl_c_during_imports_is_silent(scripted_file):
    interrupt = (
        "sys.addaudithook(lambda event, what: "
        "event == 'import' and what[0] == 'torch._C' and signal.raise_signal(signal.SIGINT))"
    )
    done = main_after(interrupt, "run", scripted_file, "Hi", "--device", "cuda")
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGINT, "", "")


@pytest.mark.targets  # test_convert_command.py has the same check within one process
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_conversion_leaves_no_file(tmp_path, number):
    source = save_checkpoint(tiny_model("llama"), tmp_path / "source")
    interrupt = (  # at the last moment, when the partial file is about to take its name
        "sys.addaudithook(lambda event, what: "
        f"event == 'os.rename' and '.gguf' in str(what[0]) and signal.raise_signal({number:d}))"
    )
    done = main_after(interrupt, "convert", source, tmp_path / "out.gguf")
    assert done.returncode == 128 + number
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == [source]


@pytest.fixture(scope="module")
def endless_file(tmp_path_factory):
    """Its template ends with the last message, so "a" is answered for ever."""
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    keys = {"llama.context_length": 65536, "tokenizer.chat_template": template}
    return write_scripted(tmp_path_factory.mktemp("process") / "endless.gguf", keys)


@pytest.mark.parametrize(
    ("stop", "status"),
    [(lambda process: process.send_signal(signal.SIGINT), 130), (lambda process: process.stdout.close(), 1)],
    ids=["ctrl-c", "closed pipe"],
)
def test_a_stopped_reply_ends_quietly(endless_file, stop, status):
    with started("run", endless_file, "a", stdin=DEVNULL, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdout.read(4) == b"baba"
        stop(process)
        assert process.wait(PATIENCE) == status
        budget, *progress = process.stderr.read().splitlines()
        assert budget.startswith(b"Context") and all(line.endswith(b"...") for line in progress)
