"""Has Claude Code, Codex and opencode each complete a tool round trip against a scripted model.

    npm install --prefix /tmp/agents @anthropic-ai/claude-code @openai/codex opencode-ai
    PATH=/tmp/agents/node_modules/.bin:$PATH python -m benchmarks.agents

The model asks for a file that holds a random word, and confirms only when a tool's result has that word.
Each client is set up as docs/server.md says, in an empty home, with its telemetry and updates off.
"""

import argparse
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.scripted_agent import CONFIRMATION, CONTEXT, write

TASK = "Read note.txt."
Setup = tuple[list[str], dict[str, str]]  # the arguments and the variables


def claude(url: str, home: Path) -> Setup:
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    return ["--model", "local", "--print", TASK], variables


def codex(url: str, home: Path) -> Setup:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
model = "local"
model_provider = "ringlet"
model_context_window = {CONTEXT}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = {{ plugins = false, apps = false, daemon_auto_start = false, daemon_updates = false }}

[model_providers.ringlet]
name = "Ringlet"
base_url = "{url}/v1"
wire_api = "responses"
""")
    return ["exec", "--skip-git-repo-check", TASK], {}


def opencode(url: str, home: Path) -> Setup:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"local": {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    config: dict[str, Any] = {
        "provider": {"ringlet": provider},
        "enabled_providers": ["ringlet"],
        "share": "disabled",
    }
    config["permission"] = {"*": "ask", "read": "allow"}  # With nobody to ask, it can only read.
    (home / "opencode.json").write_text(json.dumps(config))
    features = "AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE"
    variables = {f"OPENCODE_DISABLE_{feature}": "1" for feature in features}
    return ["run", "--pure", "--model", "ringlet/local", TASK], variables | {"npm_config_offline": "true"}


class Client(NamedTuple):
    set_up: Callable[[str, Path], Setup]
    tool: str
    arguments: Callable[[Path], dict[str, Any]]


CLIENTS = {
    "claude": Client(claude, "Read", lambda note: {"file_path": str(note)}),
    "codex": Client(codex, "exec_command", lambda note: {"cmd": f"cat {note.name}"}),
    "opencode": Client(opencode, "read", lambda note: {"filePath": str(note)}),
}


@contextmanager
def serving(model: Path) -> Iterator[str]:
    """Yield the URL of a server on a free loopback port. Its log goes to stderr."""
    flags = ["--port", "0", "--alias", "local", "--device", "cpu", "--no-warmup", "-np", "2"]
    command = [sys.executable, "-m", "ringlet", "serve", str(model), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            for line in server.stderr:
                if found := re.search(r"http://\S+", line):
                    break
                sys.stderr.write(line)
            else:
                raise SystemExit("The server did not start.")
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
            yield found[0]
        finally:
            server.terminate()


def round_trip(name: str, program: str, home: Path) -> bool:
    client, note, word = CLIENTS[name], home / "note.txt", secrets.token_hex(8)
    note.write_text(word)
    write(model := home / "model.gguf", client.tool, client.arguments(note), word)
    with serving(model) as url:
        arguments, variables = client.set_up(url, home)

        def run(*words: str) -> subprocess.CompletedProcess[str]:
            environment = {"PATH": os.environ["PATH"], "HOME": str(home), **variables}
            return subprocess.run(
                [program, *words],
                cwd=home,
                env=environment,
                input="",
                capture_output=True,
                text=True,
                timeout=600,
            )

        version, result = run("--version").stdout.strip(), run(*arguments)
    passed = result.returncode == 0 and CONFIRMATION in result.stdout
    print(
        f"{name} {version}: " + ("passed" if passed else f"FAILED\n{result.stdout}\n{result.stderr}"),
        flush=True,
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clients", nargs="*", default=[*CLIENTS], help=f"some of {', '.join(CLIENTS)}")
    results = []
    for name in parser.parse_args().clients:
        if name not in CLIENTS or not (program := shutil.which(name)):
            parser.error(f"{name} is not one of the clients, or is not on the PATH")
        with TemporaryDirectory(ignore_cleanup_errors=True) as home:
            results.append(round_trip(name, program, Path(home).resolve()))
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
