"""A proxy before a real server. It can answer a chat from a script, piece by piece, or fail as proxies do."""

import asyncio
import json
from collections import deque
from queue import SimpleQueue

from starlette.requests import Request

from ringlet.server.dialects.base import format_sse


class Script:
    """One streamed reply. The stream stays open until `end` or `cut`."""

    def __init__(self):
        self.pieces, self.tokens, self.abandoned = SimpleQueue(), 0, False

    def event(self, delta, finish_reason=None, **fields):
        timings = {"cache_n": 0, "prompt_n": 100, "predicted_n": self.tokens, "predicted_per_second": 50.0}
        choices = [{"delta": delta, "finish_reason": finish_reason}]
        self.pieces.put(format_sse([{"choices": choices, "timings": timings, **fields}]))
        return self

    def say(self, text, field="content"):
        self.tokens += 1
        return self.event({field: text})

    def think(self, text):
        return self.say(text, "reasoning_content")

    def end(self, reason="stop"):
        self.event({}, reason).pieces.put(format_sse(["[DONE]"]))
        self.cut()

    def cut(self):
        self.pieces.put(None)

    async def __call__(self, scope, receive, send):
        async def write(text, more=True):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        left, started = asyncio.ensure_future(receive()), False
        while not left.done():
            if self.pieces.empty():
                await asyncio.wait([left], timeout=0.004)
                continue
            if not started:
                started, headers = True, [(b"content-type", b"text/event-stream")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            if (piece := self.pieces.get()) is None:
                left.cancel()
                return await write("", more=False)
            await write(piece)
        self.abandoned = True


class Proxy:
    def __init__(self, server):
        self._app, server.config.loaded_app = server.config.loaded_app, self
        self.reset()

    def reset(self):
        self.chats = []  # the body of each chat request
        self.markdown = []  # each text that the page had parsed
        self.replies = deque()  # the answers to the next chats; the real model answers any others
        self.fixed = {}  # a path to the response that it always gets

    def script(self):
        self.replies.append(script := Script())
        return script

    async def __call__(self, scope, receive, send):
        body, answer = await Request(scope, receive).body(), self.fixed.get(scope["path"], self._app)
        if scope["path"].endswith("/chat/completions"):
            self.chats.append(json.loads(body))
            answer = self.replies.popleft() if self.replies else answer
        elif scope["path"].endswith("/markdown"):
            self.markdown += json.loads(body)["texts"]
        unread = [{"type": "http.request", "body": body}]

        async def replay():
            return unread.pop() if unread else await receive()

        await answer(scope, receive if isinstance(answer, Script) else replay, send)
