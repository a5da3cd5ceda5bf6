"""The chat page, in Chromium."""

import shutil
import threading

import pytest

from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.server.access import AccessPolicy
from ringlet.server.static import FILES
from tests.support.puppet import make_it_say
from tests.support.scripted import write_scripted
from tests.support.serving import serving, wait_until
from tests.support.templates import QWEN_XML

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
REPLY = "Hm.</think># Hi\n**b** <img src=x> [j](javascript:0)\n- one\n  - two\n\n|a|\n|-|\n|1|\n```\n<i>\n```"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    path = write_scripted(tmp_path_factory.mktemp("page") / "q.gguf", {"tokenizer.chat_template": QWEN_XML})
    with serving(path, access=AccessPolicy(["secret"])) as served:
        yield served


def test_its_files_need_no_key_and_may_load_nothing_from_elsewhere(served):
    for path in FILES:
        assert (
            "default-src 'self'"
            in served.http.get(path).raise_for_status().headers["content-security-policy"]
        )


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
def test_a_conversation_on_a_phone(served, monkeypatch):
    from playwright.sync_api import expect, sync_playwright

    def press(name):
        page.get_by_role("button", name=name, exact=True).click()

    def say(text):
        make_it_say(monkeypatch, served.service.model.tokenizer.encode(text))

    expect.set_options(timeout=120_000)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM) as browser:
        page = browser.new_page(viewport={"width": 360, "height": 640})
        page.goto(served.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        press("Settings")
        page.get_by_label("API key").fill("secret")
        press("Done")
        expect(page.locator("#model")).to_have_text("test")

        say(REPLY)
        page.get_by_label("Message", exact=True).fill("<b>Hello</b>")
        press("Send")
        expect(page.get_by_role("button", name="Retry")).to_be_visible()
        page.reload()
        press("Chats")
        press("<b>Hello</b>")
        for selector, text in {"h1": "Hi", "strong": "b", "li li": "two", "td": "1", "pre": "<i>"}.items():
            expect(page.locator(f".assistant {selector}")).to_have_text(text)
        expect(page.locator("#log :is(img, a, i, b)")).to_have_count(0)
        expect(page.locator("details:not([open]) div")).to_have_text("Hm.")
        assert (
            page.locator("body").bounding_box()["width"] == page.evaluate("document.body.scrollWidth") == 360
        )

        say("</think>" + "on and " * 9)
        steps, forward = threading.Semaphore(10), ModelRunner.forward
        monkeypatch.setattr(
            ModelRunner, "forward", lambda *args: steps.acquire(timeout=120) and forward(*args)
        )
        press("Retry")
        expect(page.locator(".assistant p")).to_have_text("on and on")
        expect(page.locator("footer")).to_contain_text("tokens/s")
        press("Stop")
        expect(page.get_by_role("button", name="Retry")).to_be_visible()
        wait_until(lambda: served.service._replies == 0)
        steps.release()
        served.wait_until_idle()
