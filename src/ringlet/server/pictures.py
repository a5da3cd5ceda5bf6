"""Turns the pictures of a request's messages into bytes, or into a remark for a model that cannot see."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from ringlet.errors import InputError
from ringlet.server.dialects.request import Json, left_out
from ringlet.server.dialects.unused_fields import log_left_out
from ringlet.text.pictures import check_count

MAX_TOTAL_BYTES = 256 << 20  # Files and downloads are not bounded by the size of the body.
_NO_DATA = "was left out: it has no data or URL, and this server keeps no files."


@dataclass(frozen=True)
class MediaPolicy:
    """Where a picture may come from, beside the request itself."""

    folder: Path | None = None  # the root of file:// URLs
    urls: bool = False
    private_urls: bool = False

    def read(self, url: str) -> bytes:
        from ringlet.media.picture import data_of_url, read_file

        scheme = url[:8].lower().rpartition("://")[0]
        if scheme in ("http", "https"):
            if not (self.urls or self.private_urls):
                raise InputError(
                    "This server fetches no URL. Send the picture in base64, or start it with --media-urls."
                )
            from ringlet.media.fetch import fetch

            return fetch(url, allow_private=self.private_urls)
        if scheme == "file":
            return read_file(self._local(unquote(url[len("file://") :])))
        return data_of_url(url, "A picture")

    def _local(self, name: str) -> Path:
        if not self.folder:
            raise InputError(
                "This server reads no file. Send the picture in base64, or start it with --media-path."
            )
        path = None if "\0" in name else (self.folder / name).resolve()
        if not (path and path.is_relative_to(self.folder.resolve()) and os.path.isfile(path)):  # noqa: PTH113
            raise InputError(f"There is no file {name[:200]!r} under --media-path. Check its name.")
        return path


def left_out_warning(messages: list[Json], *, sees: bool) -> Json:
    """Return the field by which a response says that a picture was left out, if one was."""
    if (urls := _urls(messages)) and not sees:
        return {"warning": "A picture was left out: this model reads only text."}
    return {"warning": f"A picture {_NO_DATA}"} if None in urls else {}


def _urls(messages: list[Json]) -> list[str | None]:
    """Return each picture's URL, or None for one that is named by a file's id."""
    contents = (each["content"] for each in messages if isinstance(each["content"], list))
    return [part["image_url"]["url"] for parts in contents for part in parts if part["type"] == "image_url"]


def with_picture_bytes(messages: list[Json], policy: MediaPolicy) -> list[Json]:
    check_count(len(_urls(messages)))
    room = MAX_TOTAL_BYTES

    def read(url: str | None) -> Json:
        nonlocal room
        if url is None:
            log_left_out("picture named by", ["file_id"])
            return {"type": "text", "text": f"[An image {_NO_DATA}]"}
        if (room := room - len(data := policy.read(url))) < 0:
            raise InputError(f"A request's pictures may have {MAX_TOTAL_BYTES >> 20} MiB in all. Send fewer.")
        return {"type": "image", "image": data}

    return _replaced(messages, read)


def without_pictures(messages: list[Json]) -> list[Json]:
    return _replaced(messages, lambda url: {"type": "text", "text": left_out("image")})


def _replaced(messages: list[Json], replacement: Callable[[str | None], Json]) -> list[Json]:
    def replaced(part: Json) -> Json:
        return replacement(part["image_url"]["url"]) if part["type"] == "image_url" else part

    return [
        each | {"content": [*map(replaced, each["content"])]} if isinstance(each["content"], list) else each
        for each in messages
    ]
