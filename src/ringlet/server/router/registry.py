"""`Registry`: the models that a request may name."""

import asyncio
from collections.abc import Callable

from ringlet.hub.catalog import Entry, find_model
from ringlet.server.dialects.errors import HttpError

MAX_NAME_LENGTH = 1024


def checked_name(name: object) -> str:
    if not (name and isinstance(name, str) and len(name) <= MAX_NAME_LENGTH and "\0" not in name):
        raise HttpError(400, "model is required; give a name from /v1/models.")
    return name


class Registry:
    """Scans the disk for each listing, and for a name that the last scan did not have."""

    def __init__(self, scan: Callable[[], dict[str, Entry]]) -> None:
        self._scan, self.models = scan, scan()
        self._scanning: asyncio.Task[dict[str, Entry]] | None = None

    async def entries(self) -> list[Entry]:
        if not self._scanning or self._scanning.done():  # Requests that come together share one scan.
            self._scanning = asyncio.create_task(asyncio.to_thread(self._scan))
        self.models = await asyncio.shield(self._scanning)
        return [*self.models.values()]

    async def find(self, name: object, missing_status: int = 400) -> Entry:
        name = checked_name(name)
        entry = find_model(self.models, name)
        if not entry or not all(part.exists() for part in entry.parts):
            await self.entries()
            entry = find_model(self.models, name)
        if not entry:
            raise HttpError(missing_status, f"model '{name}' not found; give a name from /v1/models.")
        return entry
