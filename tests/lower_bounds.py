"""Prints each dependency of pyproject.toml pinned to its lower bound, less those named as arguments."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, bound = re.match(r"([\w.\[\]-]+)>=([\w.]+)", requirement).groups()
    if name not in sys.argv[1:]:
        print(f"{name}=={bound}")
