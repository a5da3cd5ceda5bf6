"""Downloads a picture for a client of the server, without letting that client reach the server's network."""

import http.client
import ipaddress
import socket
import ssl
import time
from contextlib import closing
from urllib.parse import urljoin, urlsplit

from ringlet.errors import InputError

MAX_BYTES, MAX_SECONDS, MAX_REDIRECTS = 20 << 20, 10, 5


def fetch(url: str, *, allow_private: bool) -> bytes:
    deadline, asked = time.monotonic() + MAX_SECONDS, url
    try:
        for _ in range(MAX_REDIRECTS + 1):
            with closing(_request(url, allow_private)) as connection:
                response = connection.getresponse()
                if 300 <= response.status < 400 and (target := response.getheader("location")):
                    url = urljoin(url, target)
                    continue
                return _body(response, deadline)
        raise ValueError("it redirects too often")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"Cannot fetch {asked[:200]} ({error}). Send the picture in base64.") from None


def _request(url: str, allow_private: bool) -> http.client.HTTPConnection:
    """Connect to the very address that was checked. A second look-up of the name might give another."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("it is no HTTP address")
    secure = parts.scheme == "https"
    port = parts.port or (443 if secure else 80)
    addresses = [
        str(each[4][0]) for each in socket.getaddrinfo(parts.hostname, port, type=socket.SOCK_STREAM)
    ]
    if not (allow_private or all(ipaddress.ip_address(each).is_global for each in addresses)):
        raise ValueError("its address is private, and the server lacks --media-allow-private-urls")
    connection = http.client.HTTPConnection(parts.hostname, port)
    connection.default_port = 443 if secure else 80
    connection.sock = socket.create_connection((addresses[0], port), MAX_SECONDS)
    if secure:
        connection.sock = ssl.create_default_context().wrap_socket(
            connection.sock, server_hostname=parts.hostname
        )
    target = (parts.path or "/") + f"?{parts.query}" * bool(parts.query)
    connection.request("GET", target, headers={"user-agent": "ringlet"})
    return connection


def _body(response: http.client.HTTPResponse, deadline: float) -> bytes:
    if response.status != 200:
        raise ValueError(f"status {response.status}")
    data = bytearray()
    while piece := response.read1(1 << 20):
        data += piece
        if len(data) > MAX_BYTES or time.monotonic() > deadline:
            raise ValueError(f"it takes over {MAX_BYTES >> 20} MiB or {MAX_SECONDS} seconds")
    return bytes(data)
