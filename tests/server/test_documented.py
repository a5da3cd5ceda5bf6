"""docs/server.md marks each route and flag as the code treats it."""

import re
from pathlib import Path

from ringlet.cli.llama_flags import FLAGS, Translation
from ringlet.server.app import model_routes
from ringlet.server.refused_routes import REFUSED
from ringlet.server.router.ollama_routes import OllamaRoutes
from ringlet.server.router.routes import Router

PAGE = (Path(__file__).parents[2] / "docs/server.md").read_text(encoding="utf-8")
MARKS = [
    (name, mark)
    for names, mark in re.findall(r"^\| (.+?) \| (served|refused|without effect) \|", PAGE, re.MULTILINE)
    for name in re.findall("`(.+?)`", names)
]


def documented(mark):
    paths = (name.split()[-1] for name, given in MARKS if given == mark)
    return {re.sub("[A-Z…]+$", "", path) for path in paths if path.startswith("/")}


def test_each_route_is_marked():
    router = Router(None, None)
    routes = [*model_routes(None), *router.routes(), *OllamaRoutes(router, False).routes()]
    served = {route[:2] for route in routes}
    assert documented("served") == {"/", *(path.partition("{")[0] for _, path in served)}
    assert documented("refused") == {path.partition("{")[0] for _, path in REFUSED.keys() - served}


def test_each_flag_is_treated_as_it_is_marked():
    flags = {name: mark for name, mark in MARKS if name in FLAGS}
    assert set(flags.values()) == {"served", "refused", "without effect"}
    for name, mark in flags.items():
        (line := Translation()).add(name, ["7"] * FLAGS[name].arguments)
        assert ("refused" if line.refusals else "without effect" if line.ignored else "served") == mark, name
