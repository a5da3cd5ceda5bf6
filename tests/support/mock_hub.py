"""A Hugging Face hub on loopback, with the two routes that downloading a model takes."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> {file: bytes}
        self.gated = set()
        self.withheld = set()  # files that are listed but answer 404, as on a partial mirror
        self.downloads = []
        self.starts = []  # the first byte of each download
        self.stall_at = None  # A download sends so many bytes, and then waits for its client to leave.

    def publish(self, name, files):
        """A file given only by name holds that name."""
        self.repositories[name] = (
            files if isinstance(files, dict) else {file: file.encode() for file in files}
        )

    def go_down(self):
        self.shutdown()
        self.server_close()


@contextmanager
def serving():
    hub = MockHub()
    threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    try:
        yield hub
    finally:
        hub.go_down()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/resolve/\w+/(.+))?", path)
        name, file = route.groups() if route else (None, None)
        if name not in self.server.repositories:
            return self.respond(404, {"X-Error-Code": "RepoNotFound"})
        files = self.server.repositories[name]
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        if file is None:
            listing = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.respond(200, {}, json.dumps(listing).encode())
        if name in self.server.gated:
            return self.respond(403, {"X-Error-Code": "GatedRepo"})
        if file in self.server.withheld:
            return self.respond(404, {"X-Error-Code": "EntryNotFound"})
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        if self.command == "GET":
            self.server.downloads.append(file)
            self.server.starts.append(start)
        etag = hashlib.sha256(files[file]).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
        return self.respond(206 if start else 200, headers, files[file][start:])

    do_HEAD = do_GET

    def respond(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(sent := body[: self.server.stall_at])
            if len(sent) < len(body):
                self.rfile.read()

    def log_message(self, *arguments):
        pass
