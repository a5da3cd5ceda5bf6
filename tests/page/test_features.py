"""What the chat page offers: branches, the list, files, models and progress."""

import base64
import json

import pytest
from playwright.sync_api import expect
from starlette.responses import JSONResponse

from ringlet.server.access import AccessPolicy
from tests.support.browser import Tab
from tests.support.puppet import make_it_say
from tests.support.routing import routing, write_speaker
from tests.support.scripted import write_scripted
from tests.support.serving import serving
from tests.support.templates import QWEN_XML

pytestmark = pytest.mark.targets
PICTURE = """async ([width, height]) => {
    const canvas = new OffscreenCanvas(width, height);
    canvas.getContext("2d").fillRect(0, 0, 9, 9);
    const data = new DataTransfer();
    data.items.add(new File([await canvas.convertToBlob()], "shot.png", { type: "image/png" }));
    return data;
}"""
PASTE = "(box, clipboardData) => box.dispatchEvent(new ClipboardEvent('paste', { clipboardData }))"


def offer_models(proxy):
    """List two models as llama-server's router does. Only the second can see, and it is not loaded."""
    data = [
        {"id": name, "status": {"value": status}, "architecture": {"input_modalities": kinds}}
        for name, status, kinds in [("test", "loaded", ["text"]), ("eyes", "unloaded", ["text", "image"])]
    ]
    proxy.fixed["/v1/models"] = JSONResponse({"data": data})


def test_a_thinking_model_behind_a_key_and_a_prefix(browser, tmp_path, monkeypatch):
    path = write_scripted(tmp_path / "q.gguf", {"tokenizer.chat_template": QWEN_XML})
    with (
        serving(path, access=AccessPolicy(["secret"]), routes={"prefix": "/llm"}) as served,
        browser.new_page() as page,
    ):
        tab = Tab(page, None).open(f"{served.url}/llm/")
        expect(tab.alert).to_contain_text("needs an API key")
        tab.configure(key="secret")
        expect(tab.find("#model")).to_have_value("test")
        expect(tab.alert).to_be_empty()
        make_it_say(monkeypatch, served.service.model.tokenizer.encode("*Hm.*</think># Hi"))
        tab.send("Hello")
        expect(tab.find(".markdown h1")).to_have_text("Hi")
        tab.find("summary").click()
        expect(tab.find("details em")).to_have_text("Hm.")
        assert served.post("/llm/markdown", texts=["a"]).status_code == 401


def test_one_of_a_routers_models_answers(browser, tmp_path):
    for name in "one", "two":
        write_speaker(tmp_path / f"models/{name}.gguf", name.title())
    with routing(tmp_path, "--models-dir", tmp_path / "models") as routed, browser.new_page() as page:
        tab = Tab(page, None).open(routed.url)
        expect(tab.find("#model option")).to_have_text(["one", "two"])
        tab.find("#model").select_option("two")
        tab.send("Hi")
        expect(tab.reply.locator("p", has_text="Two quick brown")).to_be_visible()
        expect(tab.find("#context")).to_have_text("30 of 2,048 tokens")
        assert routed.loaded() == {"two"}


def test_any_message_can_be_edited_into_a_branch(tab, proxy):
    def edit(index, text):
        tab.press("Edit", tab.find("article").nth(index))
        tab.page.get_by_label("Edited message").fill(text)
        tab.page.keyboard.press("Enter")

    tab.chat("One", "1")
    tab.chat("Two", "2")
    proxy.script().say("II").end()
    edit(2, "Deux")
    expect(tab.texts).to_have_text(["One", "1", "Deux", "II"])
    assert tab.sent == ["One", "1", "Deux"]
    tab.wait_until_idle()
    edit(1, "Un")
    tab.chat("Three", "3")
    assert tab.sent == ["One", "Un", "Three"]
    tab.open().press("Previous version")
    expect(tab.texts).to_have_text(["One", "1", "Deux", "II"])
    tab.press("Previous version")
    expect(tab.open().texts).to_have_text(["One", "1", "Two", "2"])


def test_rename_search_export_and_import(tab, proxy):
    tab.chat("Cats", "They PURR")
    proxy.script().say("They sleep").end()
    tab.press("Retry")
    tab.go("New chat")
    tab.chat("Dogs", "They bark")
    for title, key in ("<i>Pets</i>", "Enter"), ("Discarded", "Escape"):
        tab.find("#chats li").last.hover()
        tab.press("Rename")
        tab.page.keyboard.insert_text(title)
        tab.page.keyboard.press(key)
    tab.open().find("#search").fill("purr they")
    expect(tab.titles).to_have_text(["<i>Pets</i>"])
    with tab.page.expect_download() as download:
        tab.manage("Pets", "Export")
    exported = json.loads(download.value.path().read_text())
    tab.manage("Pets", "Delete")
    tab.find("#search").fill("")

    circle = json.loads(json.dumps(exported).replace('"parent": null', '"parent": "nobody"'))
    remote = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1"}}]}
    ]
    faults = {"no conversations": b"{", "a tree": circle, "newer": exported | {"version": 2}}
    for cause, content in (faults | {"not in the file": remote}).items():
        tab.choose("Import", "bad.json", content)
        expect(tab.alert).to_contain_text(cause)
    expect(tab.titles).to_have_text(["Dogs"])
    for _ in range(2):
        tab.choose("Import", "pets.json", b"\xef\xbb\xbf" + json.dumps(exported).encode())
        expect(tab.texts).to_have_text(["Cats", "They sleep"])
    expect(tab.open().titles).to_have_text(["Dogs", "<i>Pets</i>"])
    tab.press("Previous version")
    expect(tab.texts).to_have_text(["Cats", "They PURR"])

    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
    tab.choose("Import", "terminal.json", {"messages": messages})
    expect(tab.texts).to_have_count(3)
    tab.chat("On", "Yes")
    assert proxy.chats[-1]["messages"][:3] == messages


def test_code_is_highlighted_and_each_block_can_be_copied(tab):
    reply = "```python\ndef f():\n\n\treturn 1\n```\n\n```nonesuch\ndef\n```"
    tab.chat("Hi", reply)
    expect(tab.find("pre .keyword")).to_have_text(["def", "return"])
    buttons = tab.find("figure button").all()
    for button, text in zip(
        [*buttons, tab.button("Copy")], ["def f():\n\n\treturn 1", "def", reply], strict=True
    ):
        button.click()
        assert tab.page.evaluate("navigator.clipboard.readText()") == text


def test_text_files_are_sent_and_a_blind_model_says_so(tab):
    tab.box.evaluate(PASTE, tab.page.evaluate_handle(PICTURE, [9, 9]))
    expect(tab.alert).to_contain_text("test cannot see pictures")
    tab.choose("Attach", "a.pdf", b"%PDF\xff\xfe", "application/pdf")
    expect(tab.alert).to_contain_text("a.pdf is neither a picture nor UTF-8 text")
    tab.choose("Attach", "a.md", "\ufeffé\r\n```\r\n".encode(), "text/markdown")
    expect(tab.find("#attached li")).to_have_text(["a.md"])
    tab.open().chat("Read it", "Yes")
    assert tab.sent == ["a.md:\n````\né\n```\n````\n\nRead it"]


def test_a_chosen_model_loads_reads_and_gets_pictures(proxy, new_tab):
    offer_models(proxy)
    tab = new_tab()
    tab.find("#model").select_option("eyes")
    expect(tab.open().find("#model")).to_have_value("eyes")
    tab.box.evaluate(PASTE, tab.page.evaluate_handle(PICTURE, [30, 20]))
    expect(tab.find("#attached img")).to_have_count(1)
    tab.box.dispatch_event("drop", {"dataTransfer": tab.page.evaluate_handle(PICTURE, [4096, 100])})
    expect(tab.find("#attached img")).to_have_count(2)
    script = proxy.script()
    tab.send("What is this?")
    expect(tab.find(".progress")).to_have_text("Loading eyes")
    script.event({}, prompt_progress={"total": 4000, "cache": 0, "processed": 1000})
    expect(tab.find(".progress")).to_have_text("Reading 4,000 tokens · 25%")
    script.think("Hm")
    expect(tab.find("summary")).to_have_text("Thinking…")
    script.say("Squares").end("length")
    expect(tab.reply).to_contain_text("Cut at the limit")

    *pictures, text = tab.sent[0]
    files = [
        base64.b64decode(part["image_url"]["url"].removeprefix("data:image/png;base64,")) for part in pictures
    ]
    assert [(int.from_bytes(png[16:20]), int.from_bytes(png[20:24])) for png in files] == [
        (30, 20),
        (2048, 50),
    ]
    assert (proxy.chats[-1]["model"], text) == ("eyes", {"type": "text", "text": "What is this?"})
    expect(tab.open().find(".user img")).to_have_count(2)
    tab.wait(lambda: tab.find(".user img").last.evaluate("(picture) => picture.width") == 288)
    assert tab.find(".user li").last.evaluate("(frame) => frame.clientWidth") == 288
    tab.find("#model").select_option("test")
    expect(tab.alert).to_contain_text("test cannot see pictures")


def test_a_stream_follows_its_end_until_the_reader_scrolls_up(tab, proxy):
    script = proxy.script().say("Line\n\n" * 60 + "Middle")
    tab.send("Hi")
    expect(tab.find("p", has_text="Middle")).to_be_in_viewport()
    tab.find("#scroller").evaluate("(scroller) => (scroller.scrollTop = 0)")
    expect(tab.button("Go to the end")).to_be_visible()
    script.say("\n\nEnd").end()
    expect(tab.find(".markdown p").last).to_have_text("End")
    expect(tab.texts.first).to_be_in_viewport()
    tab.press("Go to the end")
    expect(tab.find(".markdown p").last).to_be_in_viewport()
