"""`ringlet serve --replicas` as a real process, with Ray's processes below it, all on loopback."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.serving import Served

KEY = "none"  # the one that `Served` gives the official clients


class Replicated(Served):
    def __init__(self, process, url):
        super().__init__(None, url)
        self.process = process
        self.http.headers["x-api-key"] = KEY

    def begin(self, path, **body):
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=600)
        connection.request("POST", path, json.dumps(body), {"x-api-key": KEY})
        return connection

    def metric(self, name):
        """By replica."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = [sample for family in families for sample in family.samples]
        return {each.labels["replica"]: each.value for each in samples if each.name == f"ringlet_{name}"}

    def routed(self, path, **body):
        """Posts a request. Gives the one replica that answered, and the answer's JSON."""
        before = self.metric("replies_total")
        answer = self.post(path, **body).json()
        (replica,) = [name for name, count in self.metric("replies_total").items() if count > before[name]]
        return replica, answer

    def wait_for(self, name, values):
        eventually(lambda: sorted(self.metric(name).values()) == sorted(values))

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def replica_processes(self):
        return [each for each in self.descendants() if each.name().startswith("ray::ServeRepl")]


class Stream(threading.Thread):
    """Reads a streamed answer until it ends or `leave` is called."""

    def __init__(self, served, path, **body):
        super().__init__(daemon=True)
        self.events, self._leaving = [], False
        self._request = served.http.stream("POST", path, json=body | {"stream": True})
        self.start()
        eventually(lambda: self.events)

    def run(self):
        with self._request as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    self.events.append(json.loads(line[6:]))
                if self._leaving:
                    return

    def leave(self):
        self._leaving = True
        self.join()


def eventually(condition):
    """The limit only turns a hang into a failure. It allows for compiling the kernels on a busy machine."""
    limit = time.monotonic() + 600
    while not (result := condition()):
        assert time.monotonic() < limit
        time.sleep(0.2)
    return result


def serve_command(path, *flags):
    quick = "--device cpu --port 0 -t 1 -np 4 --no-warmup --spec-type none"
    return [sys.executable, "-m", "ringlet", "serve", str(path), *quick.split(), "--api-key", KEY, *flags]


@contextmanager
def started(command, ready, **variables):
    """Yields the process, and the group of the pattern `ready` once that has appeared in its output."""
    # Not under pytest's own folder: the path of a socket is limited to about 100 bytes.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log, environment = Path(folder, "log"), os.environ | {"RAY_TMPDIR": folder} | variables
        with log.open("w") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)

        def announced():
            assert process.poll() is None
            return re.search(f"{ready}\n", log.read_text())

        try:
            yield process, eventually(announced)[1]
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            print(log.read_text())  # shown if the test failed


@contextmanager
def replicating(path, *flags, **variables):
    with started(serve_command(path, *flags), "Serving .* at (.*)", **variables) as (process, url):
        served = Replicated(process, url)
        served.http.timeout = httpx.Timeout(600)
        with served:
            yield served


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
