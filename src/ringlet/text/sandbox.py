"""The subprocess that renders chat templates, in the Jinja dialect that `transformers` defines.

Jinja's sandbox keeps a template from reaching Python, but not from taking for ever or all the memory, even
inside one call into C. So a watchdog kills this process on a timeout. It imports nothing from Ringlet.

    stdin    a pickle for each job: (source, variables, seconds, max_characters)
    stdout   an empty line once it is ready; then a line of JSON for each job: [outcome, text]
"""

import faulthandler
import json
import pickle
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

MAX_MEMORY = 1 << 30
_DICT_ATTRIBUTES = frozenset(dir({}))


class _RefusalError(Exception):
    """Raised when a template calls `raise_exception`."""


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal's Ctrl-C is meant for the parent
    if sys.platform == "linux":  # no other system enforces it
        import resource

        with suppress(ValueError):  # a lower limit is already set
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    print(flush=True)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        source, variables, seconds, max_characters = pickle.load(sys.stdin.buffer)
        faulthandler.dump_traceback_later(seconds, exit=True)  # a thread in C, which needs no GIL
        outcome = _run(source, variables, max_characters)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(outcome), flush=True)


def _run(source: str, variables: dict[str, object], max_characters: int) -> tuple[str, str]:
    try:
        text = _compiled(source).render(variables)
    except jinja2.TemplateSyntaxError as error:
        return "broken", f"line {error.lineno} ({_one_line(error.message)})"
    except _RefusalError as error:
        return "refused", _one_line(error)
    except SecurityError as error:
        return "unsafe", _one_line(error)
    except (MemoryError, RecursionError):
        return "unsafe", "it runs out of memory"
    except Exception as error:  # a template is a program, and can fail in any way
        return "failed", _one_line(error)
    if len(text) > max_characters:
        return "unsafe", f"it writes more than {max_characters:,} characters"
    return "rendered", text


@lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    sandbox = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    # Stock Jinja hands over these two classes themselves, and with them their unchecked methods.
    sandbox.globals["dict"] = lambda *items, **named: dict(*items, **named)
    sandbox.globals["namespace"] = _public_namespace
    return sandbox.from_string(source)


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up dict keys first. Jinja tries them only after an AttributeError, which slows long chats."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _PublicNamespace(Namespace):
    """Forbids setting underscored attributes, some of which Python calls outside the sandbox."""

    def __setitem__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            raise SecurityError(f"it sets the private attribute {name!r}")
        super().__setitem__(name, value)


def _public_namespace(*items: Any, **named: object) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*items, **named).items():
        namespace[name] = value
    return namespace


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Replace Jinja's `tojson`, which sorts keys and escapes HTML, unlike the models' training data."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: str) -> NoReturn:
    raise _RefusalError(reason)


def _one_line(reason: object) -> str:
    return " ".join(str(reason)[:500].split()).rstrip(".")


if __name__ == "__main__":
    serve()
