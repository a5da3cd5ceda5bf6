"""Keeps recent responses in memory, for `previous_response_id`."""

import json
import threading
from collections import OrderedDict

from ringlet.errors import InputError
from ringlet.server.dialects.request import Json

MAX_STORED_BYTES = 64 << 20
_ENTRY_BYTES = 256  # for an id and its place in the table


class ResponseStore:
    """Each entry is a whole conversation, so forgetting the least recently used breaks no later one."""

    def __init__(self) -> None:
        self._entries, self._bytes, self._lock = OrderedDict[str, str](), 0, threading.Lock()

    def put(self, id: str, items: list[Json]) -> None:
        text = json.dumps(items)
        if len(text) > MAX_STORED_BYTES // 2:
            return
        with self._lock:
            self._entries[id] = text
            self._bytes += len(text) + _ENTRY_BYTES
            while self._bytes > MAX_STORED_BYTES:
                self._bytes -= len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES

    def get(self, id: str) -> list[Json]:
        with self._lock:
            if id not in self._entries:
                raise InputError(f"Previous response with id {id!r} not found; send the whole history.")
            self._entries.move_to_end(id)
            text = self._entries[id]
        items: list[Json] = json.loads(text)
        return items
