"""A chat template, run in a sandbox in the Jinja dialect that `transformers` defines."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ringlet.errors import InputError, ModelError

_REMEDY = "Use another file, or give a raw prompt (--raw, or generate())."


class Template:
    def __init__(self, source: str) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        # Stock Jinja hands over these two classes themselves, and with them their unchecked methods.
        sandbox.globals["dict"] = lambda *items, **named: dict(*items, **named)
        sandbox.globals["namespace"] = _public_namespace
        try:
            self._compiled = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"The chat template is broken at line {error.lineno} ({_one_line(error.message)}). {_REMEDY}"
            ) from error

    def render(self, **variables: object) -> str:
        try:
            return self._compiled.render(variables)
        except InputError:
            raise
        except SecurityError as error:
            raise ModelError(f"The chat template is unsafe ({_one_line(error)}). {_REMEDY}") from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(
                f"The chat template failed on these messages ({_one_line(error)}). "
                "Check their roles and fields."
            ) from error


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _PublicNamespace(Namespace):
    """Python calls some underscored attributes by itself, outside the sandbox, so none may be set."""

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
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"The chat template refuses these messages ({_one_line(reason)}). Change them to suit.")


def _one_line(reason: object) -> str:
    return " ".join(str(reason).split()).rstrip(".")
