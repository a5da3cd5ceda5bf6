"""The JSON file of a comparison. It is saved after each figure, and a later run adds to it."""

import json
from pathlib import Path
from typing import Any, Literal, TypedDict

from benchmarks.compare.suites import Row
from ringlet.errors import InputError
from ringlet.progress import note

Side = Literal["ringlet", "peer"]


class Outcome(TypedDict, total=False):
    """A value, or an error."""

    value: float
    deviation: float
    remark: str
    error: str


def failure(error: BaseException) -> Outcome:
    first_line = str(error).partition("\n")[0]
    return {"error": f"{type(error).__name__}: {first_line}"}


class Results:
    def __init__(self, path: Path, machine: dict[str, Any], order: list[str]) -> None:
        self._path, self._order, self.failures = path, order, 0
        self._data = json.loads(path.read_text()) if path.exists() else {"machine": machine, "rows": {}}
        if self._data["machine"] != machine:
            raise InputError(f"{path} holds figures of {self._data['machine']}. Give another --out.")

    def add(self, row: Row, side: Side, outcome: Outcome) -> None:
        rows, heading = self._data["rows"], {"model": row.file.title, "test": row.title, "unit": row.unit}
        earlier = rows.get(row.key, {})
        # A figure of other weights or lengths must not stand beside this one.
        rows[row.key] = (earlier if heading.items() <= earlier.items() else heading) | {side: outcome}
        self._data["rows"] = {key: rows[key] for key in self._order if key in rows} | rows
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self._data, indent=1) + "\n")
        partial.replace(self._path)
        self.failures += "error" in outcome
        note(f"{row.key}, {side}: " + (outcome.get("error") or f"{outcome['value']:,.2f} {row.unit}"))
