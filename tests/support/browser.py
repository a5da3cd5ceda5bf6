"""Drives the chat page in Chromium, by the names that a user sees."""

import json
import shutil
from contextlib import contextmanager

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DESKTOP, PHONE = {"width": 1200, "height": 800}, {"width": 375, "height": 700}


@contextmanager
def chromium():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)  # The limit only turns a hang into a failure.
    with sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


class Tab:
    def __init__(self, page, proxy):
        self.page, self.proxy, self.find = page, proxy, page.locator
        self.box, self.alert = self.find("#text"), self.find("#notices")
        self.texts = self.find("article .bubble, article .body > .markdown")
        self.reply, self.titles = self.find(".assistant").last, self.find("#chats a")

    def open(self, url=None):
        """Go to `url` or reload, and wait until the page shows a conversation."""
        self.page.goto(url) if url else self.page.reload()
        self.find("main.empty, article").first.wait_for()
        return self

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True).last

    def press(self, name, within=None):
        self.button(name, within).click()

    def go(self, title):
        self.page.get_by_role("link", name=title, exact=True).click()
        expected = "Ringlet" if title == "New chat" else f"{title} · Ringlet"
        self.wait(lambda: self.page.title() == expected)

    def manage(self, title, action):
        (row := self.find("#chats li", has_text=title)).hover()
        self.press(action, row)

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def chat(self, text, reply=None):
        """Send a message, and wait for the end of the scripted `reply`, or else of the real model's."""
        if reply is not None:
            self.proxy.script().say(reply).end()
        self.send(text)
        self.wait_until_idle()

    def wait_until_idle(self):
        self.find("#send").wait_for()

    def wait(self, condition):
        for _ in range(6000):
            if condition():
                return
            self.page.wait_for_timeout(10)
        raise TimeoutError

    def wait_until_saved(self):
        assert self.page.evaluate("import('./store.js').then((store) => store.flush())")

    def configure(self, **values):
        self.press("Settings")
        for name, value in values.items():
            field = self.find(f"#settings [name={name}]")
            field.select_option(value) if name in ("theme", "reasoning_effort") else field.fill(value)
        self.press("Save")

    def choose(self, button, name, content, kind="application/json"):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        with self.page.expect_file_chooser() as chooser:
            self.press(button)
        chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})

    @property
    def sent(self):
        """The contents of the last request's messages."""
        return [message["content"] for message in self.proxy.chats[-1]["messages"]]
