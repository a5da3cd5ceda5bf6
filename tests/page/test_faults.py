"""The ways in which a chat page can lose text, strand its user or lose what an earlier release saved."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect
from starlette.responses import HTMLResponse

from tests.support.browser import PHONE
from tests.support.scripted import SENTENCE

RELEASED = json.loads((Path(__file__).parents[1] / "promises/data/page_storage.json").read_text())


def test_what_the_released_page_saved_opens_whole(tab):
    stored = RELEASED | {"ringlet.chat.1": "{damaged"}
    tab.page.evaluate("(stored) => Object.assign(localStorage, stored)", stored)
    tab.open().open()  # The second load reads only the database.
    assert tab.page.evaluate("Object.keys(localStorage).sort()") == ["ringlet.chat.1", "ringlet.settings"]
    expect(tab.titles).to_have_text(["Only thinking", "Hello <b>there</b> 🦊"])
    expect(tab.find("html")).to_have_css("color-scheme", "dark")
    tab.go("Only thinking")
    tab.find("summary").click()
    expect(tab.find("details .markdown")).to_have_text("I was cut short")
    expect(tab.texts).to_have_text(["Only thinking", "", "Never answered"])
    tab.go("Hello <b>there</b> 🦊")
    expect(tab.find("h1", has_text="Hi")).to_be_visible()
    expect(tab.reply).to_contain_text("12 tokens · 34.5 tokens/s · cut at the limit")

    with tab.page.expect_request("**/completions") as request:
        tab.chat("More", "Yes")
    body, old = request.value.post_data_json, json.loads(RELEASED[min(RELEASED)])
    assert body["messages"] == [
        {"role": "system", "content": "Be brief.\nSay «please»."},
        *({name: value for name, value in each.items() if value and name != "speed"} for each in old),
        {"role": "user", "content": "More"},
    ]
    settings = {"temperature": 0.3, "top_p": 0.9, "max_tokens": 77, "reasoning_effort": "low"}
    assert settings.items() <= body.items() and request.value.headers["authorization"] == "Bearer secret"


@pytest.mark.targets
def test_two_tabs_keep_each_others_messages_and_settings(tab, new_tab):
    tab.chat("One", "1")
    tab.wait_until_saved()
    other = new_tab(tab.page.url)
    tab.chat("Two", "2")
    expect(other.texts).to_have_count(4)
    other.chat("Three", "3")
    expect(tab.texts).to_have_text(["One", "1", "Two", "2", "Three", "3"])

    # Now neither hears of the other, as when both send at the same moment.
    for each in tab, other:
        each.page.evaluate("() => { BroadcastChannel.prototype.postMessage = () => {} }")
    for each, text in (tab, "Left"), (other, "Right"):
        each.chat(text, "4")
        each.wait_until_saved()
    tab.press("Settings")
    other.configure(temperature="0.5")
    tab.find("[name=top_p]").fill("0.25")
    tab.press("Save")
    expect(tab.open().texts.nth(6)).to_have_text("Right")
    tab.press("Previous version")
    tab.chat("Five", "5")
    assert tab.sent[6:] == ["Left", "4", "Five"]
    assert {"temperature": 0.5, "top_p": 0.25}.items() <= tab.proxy.chats[-1].items()

    other.manage("One", "Delete")
    other.wait_until_saved()
    tab.chat("Six", "6")
    expect(tab.titles).to_have_count(0)
    expect(tab.open().titles).to_have_count(0)


@pytest.mark.targets
def test_every_stopped_answer_can_be_reached(tab, proxy):
    first = proxy.script().say("The first answer")
    tab.send("Hi")
    expect(tab.reply).to_contain_text("The first answer")
    tab.press("Stop")
    tab.wait(lambda: first.abandoned)
    for text in "Stub", "":
        proxy.script().say(text)
        tab.press("Retry")
        tab.wait(lambda: not proxy.replies)
        expect(tab.texts.last).to_have_text(text)
        tab.press("Stop")
    expect(tab.reply).to_contain_text("2 / 2")  # The reply without any text has gone.
    tab.open().press("Previous version")
    expect(tab.texts).to_have_text(["Hi", "The first answer"])
    expect(tab.reply).to_contain_text("Stopped")


def test_a_reload_keeps_the_conversation_and_the_text_so_far(tab, proxy):
    tab.chat("Hi")
    expect(tab.open().texts).to_have_text(["Hi", SENTENCE])
    script = proxy.script().say("So far")
    tab.send("More")
    expect(tab.reply).to_contain_text("So far")
    tab.page.evaluate("() => { IDBObjectStore.prototype.get = () => ({}) }")  # Saving hangs from here on.
    script.say(", so good")
    expect(tab.reply).to_contain_text("so good")
    expect(tab.open().texts).to_have_text(["Hi", SENTENCE, "More", "So far, so good"])
    expect(tab.reply).to_contain_text("Interrupted")


@pytest.mark.targets
def test_replies_and_drafts_stay_with_their_conversations(tab, proxy):
    script = proxy.script().say("It goes")
    tab.send("First")
    tab.box.fill("a draft")
    tab.go("New chat")
    expect(tab.box).to_have_value("")
    tab.chat("Second", "Done")
    expect(tab.find("#chats .running")).to_have_text("First")
    script.say(" on").end()
    expect(tab.find("#chats .running")).to_have_count(0)
    tab.go("New chat")
    tab.box.fill("not sent")
    expect(tab.open().box).to_have_value("not sent")
    tab.go("First")
    expect(tab.box).to_have_value("a draft")
    expect(tab.texts).to_have_text(["First", "It goes on"])
    expect(tab.reply).not_to_contain_text("Interrupted")


@pytest.mark.targets
def test_a_tab_that_only_showed_a_draft_does_not_save_it_again(tab, new_tab):
    tab.box.fill("Old")
    tab.wait_until_saved()
    expect((other := new_tab()).box).to_have_value("Old")
    tab.box.fill("Newer")
    tab.wait_until_saved()
    assert other.open().box.input_value() == "Newer"


@pytest.mark.targets
def test_a_file_that_is_slow_to_read_stays_with_its_message(tab, proxy):
    def attach(name, content=b"text"):
        tab.choose("Attach", name, content, "text/plain")
        tab.wait(lambda: tab.page.evaluate("reads.length"))

    def finish_reading():
        tab.page.evaluate("reads.pop()()")

    tab.page.evaluate("""() => {
        const read = Blob.prototype.arrayBuffer;
        window.reads = [];
        Blob.prototype.arrayBuffer = function () {
            return new Promise((resolve) => reads.push(resolve)).then(() => read.call(this));
        };
    }""")
    attach("bad.bin", b"\xff")
    tab.send("Read it")
    finish_reading()
    expect(tab.alert).to_contain_text("bad.bin is neither")
    assert tab.box.input_value() == "Read it" and not proxy.chats
    attach("a.txt")
    tab.box.press("Enter")
    finish_reading()
    expect(tab.texts).to_have_text(["Read it", SENTENCE])
    assert tab.sent == ["a.txt:\n```\ntext\n```\n\nRead it"]

    attach("b.txt")
    tab.go("New chat")
    finish_reading()
    tab.go("Read it")
    expect(tab.find("#attached li")).to_have_text(["b.txt"])
    expect(tab.box).to_have_value("")


def test_a_full_context_has_a_way_on(tab):
    tab.chat("Hi")
    tab.chat("x" * 600)
    expect(tab.alert).to_contain_text("too long for the context of 512 tokens")
    tab.chat("y" * 250)
    assert tab.sent == ["Hi", SENTENCE, "y" * 250]
    expect(tab.find("#context")).to_have_text("334 of 512 tokens")
    tab.chat("z" * 250)
    expect(tab.reply).to_contain_text("4 earlier messages left out")
    expect(tab.alert).to_be_empty()
    requests = len(tab.proxy.chats)
    tab.chat("More")
    assert tab.sent == ["z" * 250, SENTENCE, "More"] and len(tab.proxy.chats) == requests + 1


@pytest.mark.targets
def test_an_edit_can_remove_the_file_that_did_not_fit(tab):
    for name, size in ("long.txt", 600), ("short.txt", 1):
        tab.choose("Attach", name, b"x" * size, "text/plain")
    expect(tab.find("#attached li")).to_have_count(2)
    tab.chat("Hi")
    expect(tab.alert).to_contain_text("too long")
    for name in "Edit", "Remove long.txt", "Save and send":
        tab.press(name)
    expect(tab.texts).to_have_text(["Hi", SENTENCE])
    tab.press("Previous version")
    expect(tab.find(".user li")).to_have_text(["long.txt", "short.txt"])


def test_a_failure_says_what_happened_and_what_to_do(tab, proxy):
    tab.page.context.set_offline(True)
    tab.chat("Hi")
    expect(tab.alert).to_contain_text("cannot be reached. Check that it is running")
    tab.page.context.set_offline(False)
    for status, words in {502: "proxy answered", 200: "login page", 401: "needs an API key"}.items():
        proxy.replies.append(HTMLResponse("<h1>nginx</h1>", status))
        tab.press("Try again")
        expect(tab.alert).to_contain_text(words)
    proxy.fixed["/markdown"] = HTMLResponse("", 502)
    proxy.script().say("**Half** a").cut()
    tab.press("Try again")
    expect(tab.alert).to_contain_text("connection broke")
    expect(tab.texts).to_have_text(["Hi", "**Half** a"])
    expect(tab.reply).to_contain_text("Interrupted")
    proxy.fixed.clear()
    tab.chat("On", "Yes")
    expect(tab.find("strong")).to_have_text("Half")
    expect(tab.alert).to_be_empty()


COMMONMARK = r"""*args and **kwargs, \*, _it_, ***both*** <img src=x onerror=alert(1)> [j](javascript:0)
![a cat](http://127.0.0.1:1/cat.png) $\href{javascript:0}{x^2}$

    indented *code*

````md
```py
```
````

|Name|Year|Notes|
|-|-|-|
|Python|1991|`a\|b` LONG|
""".replace("LONG", "w" * 90)


def test_markdown_is_commonmark_and_a_wide_table_scrolls(tab):
    tab.page.set_viewport_size(PHONE)
    tab.chat("<b>Hi</b>", COMMONMARK)
    expect(tab.find(".markdown p")).to_contain_text("*args and **kwargs, *, it, both <img src=x onerror")
    expect(tab.find("em")).to_have_text(["it", "both"])
    expect(tab.find("em strong")).to_have_text("both")
    assert tab.find("pre").all_text_contents() == ["indented *code*", "```py\n```"]
    expect(tab.find("td code")).to_have_text("a|b")
    expect(tab.find("math msup")).to_be_visible()
    expect(tab.find("#log :is(img, b)")).to_have_count(0)
    expect(tab.find(".markdown [href]:not(use)")).to_have_text(["a cat"])
    lines = (
        "(cell) => { const r = new Range(); r.selectNodeContents(cell); return r.getClientRects().length }"
    )
    assert [cell.evaluate(lines) for cell in tab.find("td").all()[:2]] == [1, 1]
    overflow = "(node) => node.scrollWidth > node.clientWidth"
    assert [tab.find(each).evaluate(overflow) for each in (".table", "#scroller")] == [True, False]


@pytest.mark.targets
def test_text_from_right_to_left_keeps_its_order(tab):
    text = "ראשון and אחרון"
    tab.chat(text, f"# {text}\n\n{text}\n\n- {text}\n\n|{text}|\n|-|\n|{text}|")
    expect(blocks := tab.find("#log :is(.bubble, h1, p:not(.progress), th, td)")).to_have_count(6)
    starts_on_the_right = """(all) => all.map(({ firstChild: text }) => {
        const [first, last] = [0, text.length - 1].map((at) => {
            const range = new Range();
            range.setStart(text, at);
            range.setEnd(text, at + 1);
            return range.getBoundingClientRect().x;
        });
        return first > last;
    })"""
    assert blocks.evaluate_all(starts_on_the_right) == [True] * 6
    expect(tab.find(".markdown ul")).to_have_css("direction", "rtl")


def test_a_selection_outlasts_the_stream(tab, proxy):
    script = proxy.script().say("First paragraph.\n\nKeep these words")
    tab.send("Hi")
    expect(tab.find(".markdown p")).to_have_count(2)
    tab.find(".markdown").last.evaluate(
        "({ children: [a, b] }) => getSelection().setBaseAndExtent(a.firstChild, 6, b.firstChild, 10)"
    )
    for piece, selector in {" and **more**": "strong", "\n\n- a\n": "li", "\n```c\nint": "pre"}.items():
        script.say(piece)
        expect(tab.reply.locator(selector)).to_be_visible()
    assert proxy.markdown[-1].startswith(("Keep", "- a"))  # What is settled is not parsed again.
    script.say(" x;").end()
    tab.wait_until_idle()
    expect(tab.find("pre")).to_have_text("int x;")
    assert tab.page.evaluate("getSelection().toString()") == "paragraph.\n\nKeep these"


@pytest.mark.targets
def test_a_double_click_presses_one_button(tab, proxy):
    script = proxy.script().say("One")
    tab.box.fill("Hi")
    tab.button("Send").dblclick()
    expect(tab.reply).to_contain_text("One")
    script.say(" reply")
    expect(tab.reply).to_contain_text("One reply")
    tab.box.fill("Not yet")
    tab.button("Stop").dblclick(delay=60)
    expect(tab.reply).to_contain_text("Stopped")
    expect(tab.box).to_have_value("Not yet")
    assert len(proxy.chats) == 1


@pytest.mark.targets
def test_the_focus_goes_where_one_would_type_next(tab, proxy):
    def enter(control):
        control.press("Enter")
        expect(tab.box).to_be_focused()

    proxy.script().say("One")
    tab.send("Hi")
    expect(tab.reply).to_contain_text("One")
    enter(tab.button("Stop"))
    proxy.script().say("Two").end()
    enter(tab.button("Retry"))
    tab.wait_until_idle()
    tab.button("Previous version").press("Enter")
    expect(tab.button("Next version")).to_be_focused()
    enter(tab.find("#new"))
    enter(tab.titles)

    tab.page.set_viewport_size(PHONE)
    tab.button("Chats").press("Enter")
    expect(tab.find("#new")).to_be_focused()
    heights = tab.find(":is(button, nav a):visible").evaluate_all("(all) => all.map((b) => b.offsetHeight)")
    assert len(heights) > 12 and min(heights) >= 44
    tab.page.keyboard.press("Escape")
    expect(tab.find("nav")).to_be_hidden()
    expect(tab.button("Chats")).to_be_focused()
    tab.page.keyboard.press("Enter")
    enter(tab.titles)
    expect(tab.find("nav")).to_be_hidden()


@pytest.mark.targets
def test_escape_stops_a_reply_unless_it_closes_something(tab, proxy):
    script = proxy.script().say("One")
    tab.page.set_viewport_size(PHONE)
    tab.send("Hi")
    for name in "Settings", "Chats":
        tab.press(name)
        tab.page.keyboard.press("Escape")
    script.say(" more")
    tab.find("p", has_text="One more").click()
    tab.page.keyboard.press("Escape")
    expect(tab.reply).to_contain_text("Stopped")


@pytest.mark.targets
def test_escape_discards_settings_and_invalid_ones_cannot_be_saved(tab):
    tab.configure(top_p="7", system="Never")
    expect(tab.find("dialog")).to_be_visible()
    tab.page.keyboard.press("Escape")
    tab.configure(top_k="1")
    tab.chat("Hi")
    expect(tab.texts).to_have_text(["Hi", SENTENCE])
    assert tab.sent == ["Hi"] and "top_p" not in tab.proxy.chats[-1]


@pytest.mark.targets
def test_a_full_storage_gives_a_message_and_loses_nothing(tab, new_tab):
    tab.chat("Old", "Kept")
    tab.wait_until_saved()
    tab.page.evaluate("""() => {
        const refuse = () => { throw new DOMException("Full", "QuotaExceededError") };
        window.put = IDBObjectStore.prototype.put;
        IDBObjectStore.prototype.put = Storage.prototype.setItem = refuse;
    }""")
    tab.configure(system="Be brief")
    expect(tab.alert).to_contain_text("settings last only until this tab closes")
    tab.go("New chat")
    tab.chat("New", "Not lost")
    assert tab.sent == ["Be brief", "New"]
    expect(tab.alert).to_contain_text("only in this tab")
    with tab.page.expect_download() as download:
        tab.press("Export all")
    assert all(text in download.value.path().read_text() for text in ("Kept", "Not lost"))
    tab.page.evaluate("() => { IDBObjectStore.prototype.put = put }")
    tab.manage("Old", "Delete")
    expect(tab.alert).not_to_contain_text("only in this tab")
    expect(new_tab(tab.page.url).texts).to_have_text(["New", "Not lost"])
