"""The backbone's programs for each bucket, and when they are compiled."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from ringlet.backends.base import Bucket, Program


class Backbones:
    """A bucket is compiled when it is first wanted: at once or, if a larger one can stand in, by a thread."""

    def __init__(self, compile: Callable[[Bucket], list[Program]]) -> None:
        """`compile` returns a bucket's program for each stage."""
        self._compile = compile
        self.ready: dict[Bucket, list[Program]] = {}
        self._background: ThreadPoolExecutor | None = None
        self._pending: dict[Bucket, Future[list[Program]]] = {}

    def exactly(self, bucket: Bucket) -> list[Program]:
        if bucket not in self.ready:
            pending = self._pending.pop(bucket, None)
            self.ready[bucket] = pending.result() if pending else self._compile(bucket)
        return self.ready[bucket]

    def allow_stand_ins(self) -> None:
        self._background = self._background or ThreadPoolExecutor(1, "compiler")

    def without_waiting(self, bucket: Bucket) -> list[Program] | None:
        """Return the bucket's programs or, while it compiles, a larger one's; else None."""
        if bucket in self.ready or (bucket in self._pending and self._pending[bucket].done()):
            return self.exactly(bucket)
        larger = [x for x in self.ready if x.decodes >= bucket.decodes and x.prefill >= bucket.prefill]
        if not (larger and self._background):
            return None
        if bucket not in self._pending:
            self._pending[bucket] = self._background.submit(self._compile, bucket)
        return self.ready[min(larger, key=lambda each: each.rows)]

    def close(self) -> None:
        if self._background:
            self._background.shutdown(cancel_futures=True)
